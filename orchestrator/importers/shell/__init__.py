"""Reads what a shell script would run, without running any of it."""
