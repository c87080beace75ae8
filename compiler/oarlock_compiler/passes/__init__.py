"""Passes that serve every target, by the stage that they lead to."""
