"""The snapshot format: how a model leaves a trainer and comes back to life on a worker.

A snapshot is a few files, named in `description`. `capture` writes the model's part of them and
`rebuild` reads it; those two packages and `tensors` need torch, and nothing else here does.
"""
