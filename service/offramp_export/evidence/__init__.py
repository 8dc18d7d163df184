"""The trainer's calls: gathering them, and comparing the worker's model with their outputs."""
