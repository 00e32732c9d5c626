"""One driver's work on one run, as `train` and a sweep's trials share it."""
