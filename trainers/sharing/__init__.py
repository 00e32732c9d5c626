"""Several adapters in one pass over the base, in as many kernel launches as one takes."""
