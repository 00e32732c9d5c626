"""The blind test: base against adapter, on prompts that training never saw."""
