"""What each command does, step by step. They emit events, and print nothing."""
