"""A caller's mistake raises at once, says what to do, and starts nothing."""

import pytest
import torch
from torch import nn

from offramp import Axis, Exporter, Factory, OfframpError
from tests.client.models import tiny, uploaders

X = torch.zeros(2, 4)
STATE = tiny().state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": "../outside"}, "cannot be a run's name"),
        ({"run": ""}, "cannot be a run's name"),
        ({"address": "http://host:1"}, "Write HOST:PORT"),
        ({"address": "host"}, "Write HOST:PORT"),
        ({"mode": "best"}, '"min" or "max"'),
        ({"keep_best": 2}, "need `monitor`"),
        ({"keep_last": 0}, "1 or more"),
        ({"spool_bytes": "lots"}, "such as"),
        ({"token": "tök"}, "printable ASCII"),
    ],
)
def test_in_the_constructor(options, message):
    with pytest.raises(OfframpError, match=message):
        Exporter(**{"run": "run", **options})


def test_in_a_variable(monkeypatch):
    monkeypatch.setenv("OFFRAMP_SPOOL_BYTES", "-5")
    with pytest.raises(OfframpError, match="OFFRAMP_SPOOL_BYTES"):
        Exporter(run="run")


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def hollow():
    model = tiny()
    model.register_buffer("positions", torch.arange(5), persistent=False)
    return model.to("meta")


UNTIED = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": STATE}, "Pass weights as `state_dict=`"),
        ({"model": None}, "both `state_dict=` and `architecture=`"),
        ({"model": nn.LazyLinear(2)}, "has not run yet"),
        ({"model": tiny().to("meta")}, "0.weight is on the meta device"),
        ({"args": ()}, "example input is needed"),
        ({"args": [X]}, r"tuple\(batch\)"),
        ({"args": (X, X)}, r"do not fit Sequential.forward\(input\)"),
        ({"args": {"features": X}}, "To pass a dict as one argument"),
        ({"step": 1.5}, "whole number"),
        ({"metrics": {"loss": X}}, "'loss' must be one number"),
        ({"metrics": {"los": 1}}, r"monitors 'loss'.*\['los'\]"),
        ({"name": "a\nb"}, "printable"),
        ({"formats": ["ONNX file"]}, "not the name of a format"),
        ({"files": b"labels"}, "bytes need a name"),
        ({"files": "no-such-file"}, "no-such-file, which cannot be read"),
        ({"files": [3]}, "not a int"),
        ({"files": {"../labels": b""}}, "a name must be"),
        ({"files": {"model.onnx": b""}}, "a name of Offramp's own"),
        ({"files": {"a": b"", "A/b": b""}}, "both a file and a folder"),
        ({"outputs": []}, "distinct and not empty"),
        ({"prepare": True}, "must be a function"),
        ({"prepare": len, "architecture": "a:b"}, "no code is sent"),
        ({"method": "encode"}, "Sequential.encode is not a method"),
        ({"opsett": 18}, "Did you mean 'opset'"),
        ({"opset": "18"}, "wrong type"),
        ({"atol": -1}, "0 or more"),
        ({"dynamic_axes": {"x": {0: "batch"}}}, "inputs of Sequential.forward are input"),
        ({"dynamic_axes": {"input": {2: "batch"}}}, r"axis 2 of input, whose shape is \[2, 4\]"),
        ({"dynamic_axes": {"input": {0: Axis("n", 5, 2)}}}, "the smaller one first"),
        ({"architecture": "resnet50"}, "package.module:function"),
        ({"architecture": Factory("a:b", {"act": torch.relu})}, "JSON"),
        ({"state_dict": {}}, "is empty"),
        ({"state_dict": tiny().to("meta").state_dict()}, "0.weight, 0.bias.*meta device"),
        ({"state_dict": {"0.weight": STATE["0.weight"]}}, "lacks 0.bias"),
        ({"state_dict": {**STATE, "1.bias": X}}, "has no 1.bias"),
        ({"state_dict": {**STATE, "0.weight": torch.zeros(0)}}, r"0.weight \(float32 \[0\].*FSDP"),
        ({"state_dict": {"_flat_param": X}}, "only shards of _flat_param"),
        ({"model": tied(), "state_dict": UNTIED}, "ties [01].weight"),
        ({"model": None, "formats": (), "state_dict": {"weight": torch.zeros(0)}}, "fragments"),
        ({"model": hollow(), "state_dict": STATE}, r"shape \[5\] on the meta device"),
        ({"local_only": True}, "keep_local"),
    ],
)
def test_in_submit(options, message):
    with pytest.raises(OfframpError, match=message):
        Exporter(run="run", monitor="loss").submit(**{"model": tiny(), "args": X, **options})
    assert not uploaders()
