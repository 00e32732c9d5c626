"""What a config will ask of the hardware, from the model's shapes alone."""
