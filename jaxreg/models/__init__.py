"""The model families, one to a file, each with its fitted type."""
