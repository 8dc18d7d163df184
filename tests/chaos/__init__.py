"""Exports from several trainers to a cluster while its parts are killed, frozen and cut off."""
