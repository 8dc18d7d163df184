"""Offramp beside its peers, as ratios within one run. See docs/reference/performance.md."""
