"""Brings the database into line with the storage, after it was lost or restored from a backup."""
