"""A run: its folder, its record, and the way from a config to a tested adapter."""
