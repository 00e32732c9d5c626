"""What is stored: the record, the run's folder, and its lease and mirror on an object store."""
