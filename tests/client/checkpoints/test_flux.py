"""JLD2 files laid out as Flux saves them, and its layers spelled out as Flux defines them.

Arrays here have Julia's axes: features first, and the batch last.
"""

import itertools
import json

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from offramp import Client, SnapshotError
from offramp.checkpoints import reading
from offramp.snapshot.format.description import Layer
from offramp_export.load import twin
from offramp_export.refusal import Refusal
from tests.client.cli.test_cli import offramp
from tests.client.integrations import launch
from tests.client.models import run_onnx

BETA, GAMMA, MU, VARIANCE, EPS = "\u03b2", "\u03b3", "\u03bc", "\u03c3\u00b2", "\u03f5"
CHANCE = np.random.default_rng(0)


def random(*shape):
    return CHANCE.standard_normal(shape).astype("float32")


def save(path, **contents):
    numbers = itertools.count()

    def stored(value):
        if isinstance(value, np.ndarray):
            return file.create_dataset(f"_types/{next(numbers)}", data=value.T).ref, h5py.ref_dtype
        if isinstance(value, tuple):
            value = {str(number): each for number, each in enumerate(value, 1)}
        if not isinstance(value, dict):
            return value, np.asarray(int(value) if isinstance(value, bool) else value).dtype
        fields = {name: stored(each) for name, each in value.items()}
        kind = np.dtype([(name, dtype) for name, (_, dtype) in fields.items()])
        return tuple(each for each, _ in fields.values()), kind

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in contents.items():
            file[name] = value.T if isinstance(value, np.ndarray) else np.array(*stored(value))
    with path.open("r+b") as file:
        file.write(b"HDF5-based Julia Data Format, version 0.2.0")
    return path


def chain(*layers):
    return {"layers": layers}


def dense(inputs, outputs):
    return {"weight": random(outputs, inputs), "bias": random(outputs)}


def kernel(sizes, first, second, **fields):
    ones = (1,) * len(sizes)
    return {"weight": random(*sizes, first, second), "bias": False, "stride": ones} | fields


def taps(weight, *, flips):
    sizes = weight.shape[:-2]
    for place in np.ndindex(sizes):
        offset = [n - 1 - at for n, at in zip(sizes, place, strict=True)] if flips else place
        yield offset, weight[place]


def convolved(x, weight, *, flips=True):
    sizes = [n - k + 1 for n, k in zip(x.shape, weight.shape[:-2], strict=False)]
    return sum(
        np.einsum("...in,io->...on", x[tuple(map(slice, offset, np.add(offset, sizes)))], tap)
        for offset, tap in taps(weight, flips=flips)
    )


def transposed(x, weight):
    """The gradient of `convolved` by its input."""
    sizes = [n + k - 1 for n, k in zip(x.shape, weight.shape[:-2], strict=False)]
    y = np.zeros((*sizes, weight.shape[-2], x.shape[-1]), "float32")
    for offset, tap in taps(weight, flips=True):
        region = tuple(map(slice, offset, np.add(offset, x.shape[:-2])))
        y[region] += np.einsum("...on,io->...in", x, tap)
    return y


def loaded(path, module):
    saved = reading.read(path).of_flux
    module.load_state_dict(twin.bound(module, saved.layers, saved.state_dict, is_proved=False))
    return lambda x: module.eval()(torch.tensor(x.T)).detach().numpy().T


@pytest.mark.parametrize("sizes", [(3,), (3, 2), (2, 3, 2)])
@pytest.mark.parametrize("kind", ["Conv", "CrossCor", "ConvTranspose"])
def test_a_kernel_computes_what_flux_defines(tmp_path, kind, sizes):
    fields = {"Conv": {"groups": 1}, "CrossCor": {}, "ConvTranspose": {"outpad": (0,), "groups": 1}}
    layer, x = kernel(sizes, 2, 2, **fields[kind]), random(*[5, 4, 3][: len(sizes)], 2, 3)
    name = f"{kind.replace('CrossCor', 'Conv')}{len(sizes)}d"
    run = loaded(
        save(tmp_path / "m", state=layer), getattr(nn, name)(2, 2, sizes[::-1], bias=False)
    )

    is_back, weight = kind == "ConvTranspose", layer["weight"]
    expected = transposed(x, weight) if is_back else convolved(x, weight, flips=kind == "Conv")
    np.testing.assert_allclose(run(x), expected, atol=1e-5)


def test_norms_and_a_square_dense_layer(tmp_path):
    batch = {BETA: random(3), GAMMA: random(3), MU: random(3), VARIANCE: random(3) ** 2, EPS: 1e-5}
    scale, square, x = {"scale": random(3), "bias": random(3)}, dense(3, 3), random(3, 4)
    path = save(tmp_path / "m", state=chain(batch, {"diag": scale, EPS: 1e-5}, square))
    run = loaded(path, nn.Sequential(nn.BatchNorm1d(3), nn.LayerNorm(3), nn.Linear(3, 3)))

    y = (x.T - batch[MU]) / np.sqrt(batch[VARIANCE] + 1e-5) * batch[GAMMA] + batch[BETA]
    y = (y.T - y.mean(1)) / np.sqrt(y.var(1) + 1e-5)
    y = square["weight"] @ (y.T * scale["scale"] + scale["bias"]).T + square["bias"][:, None]
    np.testing.assert_allclose(run(x), y, atol=1e-4)


def reader():
    return nn.Sequential(nn.Embedding(5, 2), Channels(), nn.Conv1d(2, 3, 2, bias=False), nn.Tanh())


class Channels(nn.Module):
    def forward(self, x):
        return x.mT


def test_saved_outputs_prove_the_twin(start_server, monkeypatch, tmp_path):
    table, layer = random(2, 5), kernel((2,), 2, 3, groups=1)

    def flux(ids, flips=True):
        return np.tanh(
            convolved(table[:, ids - 1].transpose(1, 0, 2), layer["weight"], flips=flips)
        )

    ids = np.array([[1, 5], [2, 4], [5, 3]])
    contents = {"model_state": chain({"weight": table}, layer), "input": ids, "epoch": 7}
    server = start_server("--allowed-factories", "tests.*:*", env={"PYTHONPATH": launch.ROOT})
    for name, value in server.client_env.items():
        monkeypatch.setenv(name, value)
    flags = "--architecture", f"{__name__}:reader", "--format", "onnx", "--json"

    def pushed(*, flips):
        path = save(tmp_path / "m.jld2", **contents, output=flux(ids, flips).astype("float64"))
        return json.loads(offramp("push", path, "--run", "flux", *flags, code=not flips))

    assert pushed(flips=False)["error"]["code"] == "unexpected_outputs"
    status = pushed(flips=True)
    assert (status["proof"], status["step"]) == ("trainer", 7)
    others = CHANCE.integers(1, 6, (9, 4))
    ours = run_onnx(Client().job(status["id"]), input=torch.tensor(others.T - 1).contiguous())
    np.testing.assert_allclose(ours.numpy().T, flux(others), atol=1e-5)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Linear(2, 2), "2 layers with weights, and the twin 1"),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), "'layers.2' has"),
        (nn.Sequential(nn.Linear(2, 2), nn.Embedding(2, 2)), "no Embedding"),
        (nn.ModuleDict({"b": nn.Linear(2, 2), "a": nn.Linear(2, 2)}), "ambiguous"),
    ],
)
def test_a_twin_that_does_not_fit_is_refused(tmp_path, module, cause):
    with pytest.raises(Refusal, match=cause):
        loaded(save(tmp_path / "m", state=chain(dense(2, 2), dense(2, 2))), module)


def test_another_stride_is_refused():
    layers, module = [Layer("", "kernel", {"stride": (2,)})], nn.Conv1d(1, 1, 1)
    with pytest.raises(Refusal, match="its stride is"):
        twin.bound(module, layers, module.state_dict(), is_proved=False)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"model": dense(2, 2), "ema": dense(2, 2)}, "ambiguous. Choose with --key: ema, model"),
        ({"losses": random(3)}, "Save Flux.state"),
        ({"model": chain(dense(2, 2), {"Wi": random(8, 2)})}, "layers.2 has the arrays Wi"),
        ({"model": dense(2, 2), "input": random(2, 1)}, "both `input` and `output`"),
    ],
)
def test_a_file_that_is_not_one_model_names_the_cause(tmp_path, contents, cause):
    with pytest.raises(SnapshotError, match=cause):
        reading.read(save(tmp_path / "m.jld2", **contents))


def test_an_unfinished_file_says_so(tmp_path):
    path = save(tmp_path / "m.jld2", model=dense(64, 64))
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(SnapshotError, match="unfinished"):
        reading.read(path)
