"""The steps of `Exporter.submit()` that come before the snapshot and after it."""
