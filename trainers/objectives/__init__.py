"""What training minimizes. Each objective is a module here, and a job names it."""
