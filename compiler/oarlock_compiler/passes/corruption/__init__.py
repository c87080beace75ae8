"""The checks that detect silent data corruption."""
