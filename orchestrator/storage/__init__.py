"""Runs and data on an object store."""
