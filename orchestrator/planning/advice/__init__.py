"""What to change when a plan does not fit, or leaves GPUs idle."""
