"""Records what the compiler did, for `oarlock inspect`. docs/artifact-format.md has the format."""

SECTION = "inspection"
VERSION = 1
# The member of the section's ZIP archive that describes the others.
INDEX = "index.json"
