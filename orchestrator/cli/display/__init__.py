"""What each command draws."""
