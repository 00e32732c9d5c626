"""From a laptop to a cluster's Jobs API, and back. Nothing here imports torch or transformers."""
