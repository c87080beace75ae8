"""The artifact file: the plan as data, and its writer. The runtime is its only reader."""

FORMAT_VERSION = 1
