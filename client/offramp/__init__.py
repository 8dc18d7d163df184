"""Offramp."""
