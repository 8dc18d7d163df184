"""Files in, a callable out. Each opens a file as a user would."""
