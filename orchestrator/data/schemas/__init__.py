"""Turns a row of any schema into a conversation."""
