"""A run as a whole: the order of its jobs, its best and latest, its aliases, and retention."""
