"""ms-swift's keys and defaults, as of 4.6."""
