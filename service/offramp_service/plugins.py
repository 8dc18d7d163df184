"""All that another package needs to add a format. docs/reference/formats.md shows how.

Import it only from the module that the entry point names: that runs in a job's process, with torch.
"""

from offramp_export.formats.base import Format, Route
from offramp_export.model.signature import Signature, Tensors, TensorSpec
from offramp_export.reference.artifact import Runner
from offramp_export.reference.compare import AverageTolerance

__all__ = ["AverageTolerance", "Format", "Route", "Runner", "Signature", "TensorSpec", "Tensors"]
