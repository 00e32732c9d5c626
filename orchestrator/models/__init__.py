"""What the driver knows of a model before any weights are loaded."""
