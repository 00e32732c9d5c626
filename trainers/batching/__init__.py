"""From a token file to each rank's micro-batches."""
