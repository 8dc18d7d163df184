"""Checks the two links before the files: trainer's model = rebuilt model = prepared model.

`preparation` checks the second. `recorded` and `expected` check the first against outputs that the
trainer computed. Without those, `surroundings`, `set_order` and `libraries` look for the known ways
in which a worker can differ from a trainer.
"""
