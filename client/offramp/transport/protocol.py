"""What a client and a server compare before a snapshot is sent."""

PROTOCOL = 2
"""2 has snapshots of format 2, guessed modes and promotions. A server that names none speaks 1."""
