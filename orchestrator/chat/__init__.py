"""`raysft chat`: talk to a run's result."""
