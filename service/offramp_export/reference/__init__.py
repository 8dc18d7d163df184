"""Eager PyTorch as the reference: its health, the probes, and the comparison with an artifact."""
