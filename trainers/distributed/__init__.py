"""The ranks of a job, and how they reach each other."""
