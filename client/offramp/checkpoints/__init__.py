"""Weights that come from elsewhere than a live model: from checkpoint files, or from a run."""
