"""From a laptop to a cluster's Jobs API, and back. What the laptop runs imports neither torch nor transformers."""
