"""The YAML config: its schema, how it is read, and what is refused."""
