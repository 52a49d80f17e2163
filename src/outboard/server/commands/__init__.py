"""The commands that are not calls of an operation."""
