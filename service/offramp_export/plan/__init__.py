"""Decides what the files take: a part's inputs from its calls, and the axes to try."""
