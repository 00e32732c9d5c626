"""Object stores and the model hub. The driver uses these too, so they need no torch."""
