"""The client's settings, and the rules for names."""
