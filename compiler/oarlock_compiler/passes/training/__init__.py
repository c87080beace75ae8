"""The passes that make a training step of a function that returns a loss."""
