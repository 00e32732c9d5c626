"""Finds a source's files, and reads their rows. A new file format gets a line in `formats.FORMATS`."""
