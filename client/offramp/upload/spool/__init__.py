"""The folder on the node's disk where snapshots wait for the server."""

from offramp.upload.spool.folder import LOST, Entry, Spool

__all__ = ["LOST", "Entry", "Spool"]
