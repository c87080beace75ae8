"""`oarlock verify`: finds the first step of a compilation that changes a model's results."""
