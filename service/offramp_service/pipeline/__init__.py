"""What runs inside a job's disposable process: local files in, local files out.

`main.run` rebuilds the model, and `export.export_model` reads top to bottom from there.
"""

import os

# Otherwise importing onnxruntime starts a thread that reports usage, and a fork would break it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from offramp_service.pipeline.main import run
from offramp_service.pipeline.warmup import warm_up

__all__ = ["run", "warm_up"]
