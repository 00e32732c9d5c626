"""What a training step takes: memory, network traffic and time."""
