"""Gives a job the trainer's versions of its packages, on top of the worker's own."""
