"""The artifact file: the plan as data, its writer and its reader."""
