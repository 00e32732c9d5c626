"""How far a search's winner is from the best point of an exhaustive grid, and at what price."""
