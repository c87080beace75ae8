"""The files around an artifact: arrays, checkpoints and assets."""
