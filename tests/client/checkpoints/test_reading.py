"""Checkpoint files as people save them, read with no server."""

import argparse
import collections
import gzip
import json
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from offramp import SnapshotError
from offramp.checkpoints import reading
from tests.client.cli.test_push import Settings, Touch, save_distributed

MODEL = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2).bfloat16())
X = torch.ones(2)
STATE = MODEL.state_dict()
HALVES = [
    {key: value for key, value in STATE.items() if key.startswith("0") == first}
    for first in (True, False)
]


def assert_reads_whole(path, **options):
    torch.testing.assert_close(reading.read(path, **options).state_dict, STATE, rtol=0, atol=0)


def stepped(kind, **options):
    model = nn.Linear(4, 3)
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


ADAM, SGD = stepped(torch.optim.Adam), stepped(torch.optim.SGD, momentum=0.9)


@pytest.mark.parametrize(
    "contents",
    [
        {"net": STATE, "opt": ADAM},
        {"G": STATE, "o": SGD, "epoch": 3},
        {"weights": STATE, "trainer": {"adam": ADAM}},
        {"model": STATE, "criterion": {"weight": torch.ones(3)}},
        [STATE, ADAM, 7],
        {**STATE, "epoch": 3, "best": 0.5},
    ],
)
def test_the_weights_are_found_among_the_rest(contents, tmp_path):
    torch.save(contents, tmp_path / "file")
    assert_reads_whole(tmp_path / "file")


def test_an_optimizer_of_any_name_is_passed_over_in_a_distributed_checkpoint(tmp_path):
    optimizer = {"state": {"0.weight": ADAM["state"][0]}, "param_groups": ADAM["param_groups"]}
    save_distributed({"net": STATE, "opt": optimizer}, tmp_path)
    assert_reads_whole(tmp_path)


@pytest.mark.parametrize(
    ("contents", "key"),
    [
        ({"optimized": STATE}, "optimized"),
        (
            {"state_dict": nn.ModuleDict({"net": MODEL, "d": nn.PReLU()}).state_dict()},
            "state_dict.net",
        ),
        ({f"module.net.{key}": value for key, value in STATE.items()}, "net"),
    ],
)
def test_a_key_can_name_any_dict_or_a_submodule(contents, key, tmp_path):
    torch.save(contents, tmp_path / "file")
    assert_reads_whole(tmp_path / "file", key=key)
    with pytest.raises(SnapshotError, match="no weights under"):
        reading.read(tmp_path / "file", key=f"{key}x")


@pytest.mark.parametrize(
    ("beside", "left_out"),
    [
        (["criterion.weight"], True),
        (["loss_fn.pos_weight", "val_acc.tp"], True),
        (["head.weight"], False),
        (["criterion.weight", "lm_head.weight"], False),
        (["glossary.weight"], False),
    ],
)
def test_only_losses_and_metrics_are_left_out_beside_a_model(beside, left_out):
    state = dict.fromkeys(["model.weight", *beside], torch.ones(1))
    kept, losses = reading.without_losses(state)
    assert (set(kept), losses) == (({"model.weight"}, beside) if left_out else (set(state), []))


def save_legacy(contents, path, protocol):
    torch.save(contents, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


SAVERS = [
    lambda contents, path, protocol: torch.save(contents, path, pickle_protocol=protocol),
    save_legacy,
    lambda contents, path, protocol: path.write_bytes(pickle.dumps(contents, protocol)),
]
every_way = pytest.mark.parametrize("save", SAVERS, ids=["archive", "legacy", "pickle.dump"])


@every_way
@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_later_pickle_protocols_are_read(save, protocol, tmp_path):
    settings = [argparse.Namespace(lr=0.1), Path("/data"), np.ones(3), np.float32(1), b"\xff\0"]
    settings += [
        {1, 2},
        frozenset("a"),
        collections.deque([1]),
        2**80,
        "torch",
        "\udcff",
        "é" * 300,
    ]
    contents = {"collections": settings, "net": STATE, "opt": ADAM, "step": 2**40}
    save(contents, tmp_path / "file", protocol)
    assert_reads_whole(tmp_path / "file")
    assert reading.read(tmp_path / "file").step == 2**40


@every_way
def test_they_run_no_code_either(save, tmp_path):
    save({"net": STATE, "other": [Touch(tmp_path / "touched"), Settings()]}, tmp_path / "file", 4)
    with pytest.raises(SnapshotError, match=r"unsafe.*open"):
        reading.read(tmp_path / "file")
    assert_reads_whole(tmp_path / "file", ignore_objects=True)
    assert not (tmp_path / "touched").exists()


def test_nor_does_a_pickle_inside_a_storage(tmp_path):
    class Storage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(Touch(tmp_path / "touched"), 2),)

    (tmp_path / "file").write_bytes(pickle.dumps({"net": STATE, "other": Storage()}, 4))
    for ignore_objects in (False, True):
        with pytest.raises(SnapshotError):
            reading.read(tmp_path / "file", ignore_objects=ignore_objects)
    assert not (tmp_path / "touched").exists()


@every_way
def test_a_cut_file_of_a_later_protocol_is_refused(save, tmp_path):
    save(STATE, tmp_path / "file", 4)
    whole = (tmp_path / "file").read_bytes()
    for length in random.Random(0).sample(range(1, len(whole)), 40):
        (tmp_path / "file").write_bytes(whole[:length])
        with pytest.raises(SnapshotError), warnings.catch_warnings(action="ignore"):
            reading.read(tmp_path / "file")


def save_shards(folder, pattern, index=None):
    names = [pattern.format(number) for number in (1, 2)]
    for name, half in zip(names, HALVES, strict=True):
        (safetensors.torch.save_file if "safetensors" in name else torch.save)(half, folder / name)
    if index:
        weight_map = {key: name for name, half in zip(names, HALVES, strict=True) for key in half}
        (folder / index).write_text(json.dumps({"meta": {}, "weight_map": weight_map}))
    return [folder / name for name in names]


DIFFUSERS = "diffusion_pytorch_model"
USUAL = "model-0000{}-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        USUAL,
        (USUAL[0], None),
        ("pytorch_model-0000{}-of-00002.bin", "pytorch_model.bin.index.json"),
        (DIFFUSERS + "-0000{}-of-00002.safetensors", f"{DIFFUSERS}.safetensors.index.json"),
        (
            DIFFUSERS + ".fp16-0000{}-of-00002.safetensors",
            f"{DIFFUSERS}.safetensors.index.fp16.json",
        ),
        (DIFFUSERS + "-0000{}-of-00002.fp16.safetensors", None),
        ("part{}.pt", "mine.index.json"),
    ],
)
def test_shards_are_read_together_and_never_alone(pattern, index, tmp_path):
    shards = save_shards(tmp_path, pattern, index)
    assert_reads_whole(tmp_path)
    if index:
        assert_reads_whole(tmp_path / index)
    for shard in shards:
        with pytest.raises(SnapshotError, match="only one of 2 shards"):
            reading.read(shard)

    shards[1].unlink()
    for path in (tmp_path, shards[0]):
        with pytest.raises(SnapshotError, match=r"of 2 shards|not in that folder"):
            reading.read(path)


def test_an_index_takes_the_architecture_from_its_folder(tmp_path):
    save_shards(tmp_path, *USUAL)
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    assert reading.read(tmp_path / USUAL[1]).architecture.class_name == "BertModel"


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({}, "lists no weights"),
        ({"0.weight": USUAL[0].format(1)}, "leaves out model-00002"),
        ({"0.weight": USUAL[0].format(2), "0.bias": USUAL[0].format(1)}, "does not have"),
        ({"0.weight": "../elsewhere"}, "not in that folder"),
        (None, "malformed"),
    ],
)
def test_an_index_that_is_wrong_says_how(weight_map, message, tmp_path):
    save_shards(tmp_path, USUAL[0])
    (tmp_path / USUAL[1]).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(SnapshotError, match=message):
        reading.read(tmp_path / USUAL[1])


@pytest.mark.parametrize("pattern", ["consolidated.0{}.pth", "mp_rank_0{}_model_states.pt"])
def test_one_rank_of_a_model_parallel_checkpoint_is_refused(pattern, tmp_path):
    torch.save(STATE, first := tmp_path / pattern.format(0))
    assert_reads_whole(first)
    torch.save(STATE, tmp_path / pattern.format(1))
    with pytest.raises(SnapshotError, match="one rank's share"):
        reading.read(first)


def test_shards_that_split_a_tensor_are_not_joined(tmp_path):
    for number in (1, 2):
        torch.save(STATE, tmp_path / f"model-{number}-of-2.pt")
    with pytest.raises(SnapshotError, match="both have"):
        reading.read(tmp_path)


@pytest.mark.parametrize("name", ["epoch-3-of-10.pt", "fold_1_of_5.pt", "model-00001-of-00001.bin"])
def test_a_whole_model_with_numbers_in_its_name_is_no_shard(name, tmp_path):
    torch.save(STATE, tmp_path / name)
    assert_reads_whole(tmp_path / name)


def test_a_diffusers_folder_gives_its_one_model_or_names_the_choices(tmp_path):
    (unet := tmp_path / "unet").mkdir()
    (unet / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(SnapshotError, match=r"diffusers pipeline.*unet"):
        reading.read(tmp_path)

    safetensors.torch.save_file(STATE, unet / f"{DIFFUSERS}.fp16.safetensors")
    assert_reads_whole(unet)
    safetensors.torch.save_file(HALVES[0], unet / f"{DIFFUSERS}.ema.safetensors")
    with pytest.raises(SnapshotError, match=r"several models.*ema.*fp16"):
        reading.read(unet)
    safetensors.torch.save_file(STATE, unet / f"{DIFFUSERS}.safetensors")
    assert_reads_whole(unet)


@pytest.mark.parametrize("name", ["optimized_model", "upscaler", "random_init", "scheduled_ema"])
def test_a_model_whose_name_is_like_an_optimizers_is_not_passed_over(tmp_path, name):
    torch.save({name: STATE, "baseline": HALVES[0], "optimizer_G": ADAM}, path := tmp_path / "a.pt")
    with pytest.raises(SnapshotError, match=f"ambiguous. Choose with --key: {name}, baseline"):
        reading.read(path)
    assert_reads_whole(path, key=name)


@pytest.mark.parametrize("name", ["adapter_model.bin", "style/adapter_model.safetensors"])
def test_a_base_is_not_taken_without_the_adapter_beside_it(tmp_path, name):
    safetensors.torch.save_file(STATE, tmp_path / "model.safetensors")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(SnapshotError, match=rf"PEFT adapter \({name}\)"):
        reading.read(tmp_path)


@pytest.mark.parametrize("sharded", [False, True])
def test_two_sets_of_weights_in_a_folder_must_agree(tmp_path, sharded):
    def save_bin(state):
        if not sharded:
            return torch.save(state, tmp_path / "pytorch_model.bin")
        for number, half in enumerate(HALVES, 1):
            torch.save({key: state[key] for key in half}, tmp_path / f"model-{number}-of-2.bin")
        return None

    safetensors.torch.save_file(STATE, tmp_path / "model.safetensors")
    save_bin(STATE)
    assert_reads_whole(tmp_path)
    save_bin(STATE | {"2.bias": STATE["2.bias"] + 1})
    with pytest.raises(SnapshotError, match=r"two sets of weights: model.safetensors and .*\.bin"):
        reading.read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "save"),
    [
        ("NumPy arrays", lambda file: np.savez(file, w=np.ones(2))),
        ("a NumPy array", lambda file: np.save(file, np.ones(2))),
        ("torch.export", lambda f: torch.export.save(torch.export.export(nn.ReLU(), (X,)), f)),
        ("another program", lambda file: pickle.dump({"w": [1]}, file, 2)),
        ("compressed", lambda file: file.write(gzip.compress(b"weights"))),
        ("GGUF", lambda file: file.write(b"GGUF\3\0\0\0{")),
        ("HDF5", lambda file: file.write(bytes(512) + b"\x89HDF\r\n")),
        ("web page", lambda file: file.write(b"\n<!DOCTYPE html>")),
    ],
)
@pytest.mark.parametrize("name", ["model.bin", "model.safetensors"])
def test_a_file_of_another_kind_is_called_that(tmp_path, name, kind, save):
    with (tmp_path / name).open("wb") as file:
        save(file)
    with pytest.raises(SnapshotError, match=f"{kind}.*which Offramp does not read"):
        reading.read(tmp_path / name)
