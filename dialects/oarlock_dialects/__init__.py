"""The `oar` dialect: its types, op builders and per-op rules."""
