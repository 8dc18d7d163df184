"""Turns a PyTorch model into files that are shown to compute what it does.

This library knows no server, database, storage or sandbox. `api.export` reads top to bottom.
Importing it, its `manifest` or its `workspace` does not import torch.
"""

import os

# Otherwise importing onnxruntime starts a thread that reports usage, and a fork would break it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
