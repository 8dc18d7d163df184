"""The formats. To add one, write a `Format` and list it here, after any that it needs."""

from offramp_service.pipeline.formats.base import Format
from offramp_service.pipeline.formats.onnx.float32 import Onnx
from offramp_service.pipeline.formats.onnx.reduced import OnnxFloat16, OnnxInt8
from offramp_service.pipeline.formats.pt2 import Pt2
from offramp_service.pipeline.formats.torchscript import TorchScript

# Converting to ONNX can fix sizes in the program that pt2 saves, so pt2 goes first.
FORMATS: tuple[type[Format], ...] = (Pt2, Onnx, TorchScript, OnnxFloat16, OnnxInt8)
