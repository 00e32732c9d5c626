"""Turns a split's rows into a token file."""
