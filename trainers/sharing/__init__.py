"""Several adapters in one pass over the base, whose operations do not grow in number with them."""
