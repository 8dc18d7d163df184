"""The formats. Each is a `base.Format` that an entry point names."""
