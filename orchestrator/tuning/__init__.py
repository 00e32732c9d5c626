"""`raysft sweep`: Ray Tune chooses and stops trials, and resident workers train them."""
