"""What the submitter asks of an export."""

from __future__ import annotations

from collections.abc import Collection

from msgspec import Struct

from offramp.snapshot.tokens import Tokens

AUTO = "auto"
GENERATE = "onnx-generate"
"""The graphs that have inputs of their own."""
CHECKPOINTS = frozenset({"huggingface", "adapter", "gguf", "gguf-q8", "gguf-q4"})
"""The formats that convert no graph."""
MOST_PARTS = 16
FORMATS_GROUP = "offramp.formats"
"""The entry points under which a worker finds formats."""


def needs_no_example(formats: Collection[str] | None) -> bool:
    """Whether one of them is for models that generate, whose inputs can be made up."""
    return not CHECKPOINTS.union([GENERATE]).isdisjoint(formats or ())


class Axis(Struct, frozen=True, omit_defaults=True):
    """A dynamic axis with limits, for `dynamic_axes`. The files reject other sizes.

    Attributes:
        name: Axes of one name have one size.
        min: The smallest size.
        max: The largest size.
        multiple_of: The step between sizes, such as a network's stride.
    """

    name: str
    min: int | None = None
    max: int | None = None
    multiple_of: int | None = None


class Options(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options of `Exporter.submit` that the worker acts on."""

    formats: tuple[str, ...] | None = None
    """Each must pass. None: ONNX must, and TorchScript is delivered if it does."""
    dynamic_axes: dict[str, dict[int, Axis]] | str = {}
    """By input or parameter name. `AUTO` leaves them to the worker, and any other lone name
    stands for axis 0 of every input but scalars."""
    method: str = "forward"
    opset: int | None = None
    output_names: tuple[str, ...] | None = None
    atol: float | None = None
    rtol: float | None = None
    merge_lora: bool = False
    require_proof: bool = False
    accept_branches: tuple[str, ...] = ()
    """Lines, as `FILE:LINE`, at which the files may keep the example's side of a branch."""
    outputs: tuple[str, ...] | None = None
    """The outputs to keep, by the names that they have by default."""
    input_names: dict[str, str] = {}
    """New names for inputs. An empty one takes a parameter's name off the tensors inside it."""
    parts: dict[str, Options] | None = None
    """With any, the options above are only those of the calls that the parts are found in. With
    None, the worker exports the parts that the model's family has."""
    folder: str = ""
    """Where a part's files lie."""
    hub_name: str = ""
    """Such as `onnx/text_model`: the ONNX files lie there, named as on the Hugging Face Hub."""
    tokens: Tokens | None = None
    """For `CHECKPOINTS`, what the tokenizer among the files gave in the trainer."""
    base_vocabulary: int | None = None
    """For an adapter, the size of its base's vocabulary before any resizing, if that is known."""
