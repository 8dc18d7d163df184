"""PyTorch's operator samples through the whole pipeline: none may be silently wrong."""

import contextlib
import io
import random
from collections import Counter

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")

LEAST_DELIVERED = 0.88
INTEGER_ARITHMETIC = """
    abs add amax amin argmax argsort bitwise_and bitwise_left_shift bitwise_right_shift bucketize
    clamp clamp_max clamp_min cummax cumprod cumsum diff div.floor_rounding div.trunc_rounding eq
    floor_divide fmod ge kthvalue max.binary max.reduction_with_dim maximum median minimum mul neg
    remainder searchsorted sign sort sub sum topk where
"""


def results(folder, floats, integers):
    # Importing the samples takes seconds, which every test process would spend on collection.
    from tests.export.operators.judging import judge
    from tests.export.operators.samples import NAMES, samples

    widths = torch.int8, torch.int16, torch.int32, torch.int64
    for dtype, choose in ((torch.float32, floats), *((width, integers) for width in widths)):
        for sample in samples(dtype, choose(NAMES)):
            with contextlib.redirect_stdout(io.StringIO()) as log, contextlib.redirect_stderr(log):
                result = judge(sample, folder)
            if result.outcome in ("refused", "wrong"):
                print(f"{sample.name}: {result.outcome}. {result.detail[:200]}")
            yield result.outcome


def test_a_seeded_sample_of_operators(tmp_path):
    draw = random.Random(0).sample
    integers = INTEGER_ARITHMETIC.split()
    counts = Counter(results(tmp_path, lambda names: draw(names, 14), lambda _: draw(integers, 1)))

    assert not counts["wrong"]
    assert counts["refused"] <= counts.total() / 4


@pytest.mark.operators
@pytest.mark.timeout(3600)
def test_every_operator(tmp_path):
    counts = Counter(results(tmp_path, list, lambda _: INTEGER_ARITHMETIC.split()))
    print(f"{counts.total()} samples: {dict(counts)}")

    assert not counts["wrong"]
    assert 1 - counts["refused"] / counts.total() >= LEAST_DELIVERED


@pytest.mark.operators
@pytest.mark.timeout(3600)
def test_the_fallback_route_delivers_no_operator_that_is_wrong_in_it(tmp_path, only_route):
    only_route("trace")
    counts = Counter(results(tmp_path, list, lambda _: INTEGER_ARITHMETIC.split()))
    print(f"{counts.total()} samples: {dict(counts)}")

    assert counts["right"]
    assert not counts["wrong"]
