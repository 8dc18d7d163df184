"""Finds the weights to send, through wrappers and shards. Nothing is copied here."""
