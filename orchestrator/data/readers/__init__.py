"""Finds a source's files, and reads their rows one at a time."""
