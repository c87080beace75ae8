"""The passes that cut a model into stages, and run micro-batches through them."""
