"""A transformers model as we train it: loading, adapters, attention and the forward pass."""
