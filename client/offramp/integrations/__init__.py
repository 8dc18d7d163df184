"""Glue for training frameworks. Users import `offramp.lightning` and `offramp.transformers`."""
