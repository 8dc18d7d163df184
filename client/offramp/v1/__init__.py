"""Stubs generated from proto/offramp/v1/export.proto by `make stubs`."""
