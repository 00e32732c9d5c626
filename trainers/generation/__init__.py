"""Answers prompts, in batches for the blind test and as a stream for `chat`."""
