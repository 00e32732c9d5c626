"""From the files that users bring to prepared tokens. `preparation` leads through the steps.

`readers` gives a file's rows, `schemas` makes a conversation of each, `tokens` writes the token
files, and `audit` looks for repeats and leaks in them.
"""
