"""What a client and a server compare before a snapshot is sent."""

PROTOCOL = 2
"""2 has snapshots of format 2, and `Policy.mode_is_guessed`. A server that names none speaks 1."""
