"""Decides whether an earlier job's graph is this job's too."""
