"""How a model leaves a trainer and is rebuilt on a worker.

`take` plans a snapshot and copies it into memory. `weights` finds its tensors, `capture` pickles
the rest of the model, and `rebuild` loads that again. `format` defines the files.
"""
