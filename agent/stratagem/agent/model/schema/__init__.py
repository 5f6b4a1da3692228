"""The pydantic schema of a mission file, with set expansion and size limits."""
