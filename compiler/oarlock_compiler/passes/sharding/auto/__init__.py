"""Predicts what a sharding costs, searches for the cheapest, and keeps it as a plan."""
