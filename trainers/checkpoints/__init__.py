"""What is trained, stored whole and by name."""
