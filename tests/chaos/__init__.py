"""Exports from several trainers to a cluster while its parts are killed, frozen and cut off."""

STEPS_PER_LIFE = 10_000
"""Each process of a trainer has a range of steps to itself."""
