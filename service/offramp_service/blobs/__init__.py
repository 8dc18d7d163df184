"""Which chunks and graphs are stored, who needs them, and when they may be deleted."""
