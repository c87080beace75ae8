"""The compiler: passes, targets and the artifact writer."""
