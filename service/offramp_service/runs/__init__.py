"""A run as a whole: its best and latest jobs, its aliases, and retention."""
