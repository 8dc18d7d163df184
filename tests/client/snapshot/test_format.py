"""The snapshot's reader: whatever it is given, the result is right or a SnapshotError."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp import SnapshotError
from offramp.snapshot.format import tree
from offramp.snapshot.format.assemble import Assembly
from offramp.snapshot.format.tensors import load_state_dict

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


class Bytes:
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size
        return self.data[offset : offset + length]


def part(arrays, **description):
    arrays = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
    return {
        "weights.safetensors": safetensors.numpy.save(arrays),
        "snapshot.json": json.dumps({"format": 1, **description}).encode(),
    }


def assembled(*parts):
    with tempfile.TemporaryDirectory() as folder:
        Assembly([{n: Bytes(data) for n, data in p.items()} for p in parts]).write(Path(folder))
        return load_state_dict(Path(folder, "weights.safetensors"))


@st.composite
def grids(draw):
    """A tensor, and its shards: uneven, empty, and in any order."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    whole = np.arange(math.prod(shape), dtype=draw(st.sampled_from(["u1", "i2", "f4", "f8"])))
    flat = draw(st.booleans())
    frame = whole if flat else whole.reshape(shape)
    edges = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=2))), n] for n in frame.shape]
    parts = []
    for cell in np.ndindex(*(len(axis) - 1 for axis in edges)):
        box = tuple(slice(axis[at], axis[at + 1]) for axis, at in zip(edges, cell, strict=True))
        where = {"start": box[0].start} if flat else {"offset": [span.start for span in box]}
        parts.append(
            (frame[box].size, part({"w": frame[box]}, shards={"w": {"shape": shape, **where}}))
        )
    return whole.reshape(shape), draw(st.permutations(parts))


@quick
@given(grids())
def test_shards_that_tile_a_tensor_make_it_whole(grid):
    whole, parts = grid
    np.testing.assert_array_equal(assembled(*(files for _, files in parts))["w"], whole)


@quick
@given(grids())
def test_a_shard_too_few_or_too_many_is_found(grid):
    full = [files for size, files in grid[1] if size]
    wrong = [[*full, full[0]]] + ([full[1:], [full[1], *full[1:]]] if len(full) > 1 else [])
    for parts in wrong:
        with pytest.raises(SnapshotError, match="exactly once"):
            assembled(*parts)


WHOLE = part(
    {"a": np.ones((2, 3), "f4"), "b": np.ones(3, "u1")},
    ties={"c": "a"},
    objects={"d": {"$tuple": [{"$tensor": "b"}, {"$float": "nan"}]}},
    shards={"a": {"shape": [2, 3], "offset": [0, 0]}},
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["a", "F32", "$tensor", "onnx"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["a", "shape", "offset", "kind", "$tensor", "$sparse", "$dict", "$int"]
            ),
            inner,
            max_size=3,
        )
    ),
)


def survives(files):
    try:
        return isinstance(assembled(files), dict)
    except SnapshotError as error:
        return bool(str(error))


@quick
@given(
    st.sampled_from(sorted(WHOLE)), st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3)
)
def test_damaged_bytes_never_crash_the_reader(name, at, inserted, removed):
    assert survives(WHOLE | {name: WHOLE[name][:at] + inserted + WHOLE[name][at + removed :]})


@quick
@given(st.sampled_from(["ties", "objects", "shards", "options", "architecture", "format"]), JSON)
def test_a_malformed_description_never_crashes_the_reader(field, value):
    description = json.loads(WHOLE["snapshot.json"]) | {field: value}
    assert survives(WHOLE | {"snapshot.json": json.dumps(description).encode()})


def test_every_truncation_is_named():
    data = WHOLE["weights.safetensors"]
    for size in range(len(data)):
        with pytest.raises(SnapshotError, match="truncated"):
            assembled(WHOLE | {"weights.safetensors": data[:size]})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([part({}, format=3)], "has format 3"),
        ([part({}, architecture={"kind": "captured"})], "no model.pkl"),
        ([part({}, ties={"a": "b"})], "tied to 'b'"),
        ([{"snapshot.json": b'{"format": 1}'}], "no weights.safetensors"),
        ([part({}), part({"w": np.ones(1)})], "rank 0's model does not have"),
    ],
)
def test_an_inconsistent_snapshot_is_named(parts, message):
    with pytest.raises(SnapshotError, match=message):
        assembled(*parts)


def test_a_tree_keeps_what_checkpoints_hold():
    value = {
        "plain": [None, True, 2**70, -0.5, float("inf"), "$text", b"\0"],
        "$odd": {0: (1, 2), (1, "a"): {3}},
        "milestones": Counter([3, 3, 5]),
        "torch": [torch.bfloat16, torch.device("cpu"), torch.ones(2)],
        "other": [Path("a/b"), np.arange(2)],
    }
    stored = {}

    def store(tensor, path):
        stored[path] = tensor
        return path

    text = json.dumps(tree.encode(value, "", store), allow_nan=False)
    assert repr(tree.decode(json.loads(text), stored.__getitem__)) == repr(value)
