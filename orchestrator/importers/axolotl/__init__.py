"""Axolotl's configs."""
