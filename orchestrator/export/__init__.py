"""`raysft export`: a run's result as a folder that can be shipped."""
