"""What Megatron allows, what it needs installed, and its pipeline layouts."""
