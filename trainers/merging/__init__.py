"""Merges a run's weights into its base's own files, one file at a time."""
