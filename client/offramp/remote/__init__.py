"""Talking to a server: the connection, and its answers as plain values."""
