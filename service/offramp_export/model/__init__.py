"""Builds the model, prepares it for export, and gives it a flat signature."""
