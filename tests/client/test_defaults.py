"""What a new user may do by mistake, with default settings, and must not lose a model by."""

import errno
import json
import math
import os
import pickle

import pytest
import torch

import offramp
from offramp import Client, Exporter, JobNotFound
from offramp.config import direction
from offramp.snapshot.format.divergence import first_diverged
from offramp.snapshot.format.tensorfile import DTYPES, lay_out
from offramp.upload.spool import Spool
from tests.client.cli.test_cli import offramp as command
from tests.client.test_runs import steps
from tests.support import eventually, free_port

pytestmark = pytest.mark.usefixtures("client")


def submit(exporter, step, value=None, size=1, **options):
    weights = {"w": torch.full([size], float(step if value is None else value))}
    return exporter.submit(None, state_dict=weights, formats=(), step=step, **options)


def scored(run, monitor, scores, **settings):
    with Exporter(run=run, monitor=monitor, **settings) as exporter:
        jobs = [submit(exporter, at, metrics={monitor: each}) for at, each in enumerate(scores)]
    return [job.wait(60) for job in jobs]


def away(**settings):
    return Exporter(f"127.0.0.1:{free_port()}", **settings)


def spooled(exporter, run):
    eventually(lambda: not exporter._session().handoff._offered)
    exporter.close(patience=0)
    records = Spool(exporter._spool.folder).records()
    return [each.submission.step for each in records if each.submission.run == run]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "val_acc eval_accuracy val/mIoU valF1 acc1 top5 metrics/mAP50-95(B) eval_rougeL"),
        ("min", "loss val/dice_loss top1_error eval_wer valLoss perplexity RMSE fid_score"),
        (None, "score eval_metric neg_loss acc_drop loss/dice accumulated keymap reward_std ???"),
        (None, "val_dice_ce fpr_at_95_recall depth_map_l1 top1_miss_rate iou_distance val_1-iou"),
        ("max", "f1-score eval_exact_match recall_at_5 acc/val val_f1_macro ndcg@10 val_auc_epoch"),
        ("min", "loss/total loss/val eval_runtime_loss"),
    ],
)
def test_a_name_gives_a_direction_only_where_it_is_clear(mode, names):
    assert {name: direction.of_name(name) for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )


def test_an_accuracy_needs_no_mode(client, run_name):
    statuses = scored(run_name, "val_acc", [0.1, 0.9, 0.2, 0.5], keep_best=1)
    assert (steps(client, run_name), client.best(run_name).status().step) == ([1, 3], 1)
    assert not statuses[-1].warnings


@pytest.mark.parametrize("only_improved", [False, True])
def test_an_unknown_metric_keeps_both_ends_and_says_so(client, run_name, caplog, only_improved):
    scored(run_name, "score", [5, 7, 9, 1, 4, 3], keep_best=1, only_improved=only_improved)
    assert steps(client, run_name) == ([2, 3] if only_improved else [2, 3, 5])
    assert client.best(run_name).status().step == 3
    assert caplog.text.count('Pass mode="min" or mode="max"') == 1
    assert not client.prune(run_name, bool)


def test_an_exporter_that_goes_back_leaves_the_later_steps_alone(client, run_name):
    with Exporter(run=run_name, keep_last=1) as exporter:
        for step in (1, 5, 9, 6, 7):
            submit(exporter, step).wait(60)
    assert steps(client, run_name) == [9, 7]


@pytest.mark.parametrize("name", [name for name in DTYPES if name[0] in "FBC" and name != "BOOL"])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_nan_is_found_in_any_dtype_and_an_infinity_only_in_a_weight(name, sign):
    dtype = getattr(torch, DTYPES[name][0])

    def diverges(key, last):
        values = torch.ones(2**19 + 1)
        values[-1] = math.copysign(last, sign)
        data = values.to(dtype).view(torch.uint8).numpy().tobytes()
        file = lay_out([("steps", "I64", (1,)), (key, name, values.shape)]).encoded
        return first_diverged("file", memoryview(file + b"\xff" * 8 + data)) == key

    assert diverges("bias", math.nan)
    assert not diverges("weight", min(torch.finfo(dtype).max, 3e38))
    if name != "F8_E4M3":
        assert (diverges("weight", math.inf), diverges("mask", math.inf)) == (True, False)


def test_diverged_weights_push_out_nothing_and_are_not_chosen(client, run_name, caplog):
    with Exporter(run=run_name, keep_last=2, monitor="loss") as exporter:
        for step in range(7):
            value = math.nan if step > 2 else None
            status = submit(exporter, step, value, metrics={"loss": 9 - step}).wait(60)
    assert (status.diverged, steps(client, run_name)) == (True, [1, 2, 5, 6])
    assert client.latest(run_name).status().step == client.best(run_name).status().step == 2
    assert offramp.restore(run_name).step == 2
    assert "(step 6) have diverged" in caplog.text


def test_a_diverged_model_whose_conversion_failed_is_not_restored(run_name):
    model = torch.nn.Linear(2, 2)
    with Exporter(run=run_name) as exporter:
        exporter.submit(model, step=0, formats=())
        model.bias.data[0] = math.nan
        assert exporter.submit(model, torch.ones(1, 2), step=1).wait(120).error
    assert offramp.restore(run_name).step == 0


def test_a_run_that_has_only_diverged_weights_gives_them_with_a_warning(run_name, caplog):
    with Exporter(run=run_name) as exporter:
        submit(exporter, 0, math.nan).wait(60)
    assert offramp.restore(run_name).step == 0
    assert "The run has no others" in caplog.text


@pytest.mark.parametrize("settings", [{"keep_local": 2}, {"spool_bytes": 10**6}])
def test_on_the_node_too_diverged_weights_push_out_nothing(run_name, settings):
    exporter = away(run=run_name, **settings)
    for step in range(8):
        value = math.nan if step > 1 else None
        submit(exporter, step, value, 50_000, local_only="keep_local" in settings)
    assert spooled(exporter, run_name) == [0, 1, 6, 7]
    assert offramp.restore(run_name, exporter._setup.address).step == 1


def test_a_small_spool_budget_costs_no_other_run_its_snapshots():
    with_room, cramped = away(run="roomy"), away(run="cramped", spool_bytes=1)
    for exporter in (with_room, cramped):
        for step in range(4):
            submit(exporter, step)
        spooled(exporter, exporter.run)
    assert (spooled(with_room, "roomy"), spooled(cramped, "cramped")) == ([0, 1, 2, 3], [3])


def test_restore_takes_no_snapshot_that_is_for_another_server(run_name, caplog):
    submit(elsewhere := away(run=run_name), 7)
    assert spooled(elsewhere, run_name) == [7]
    with pytest.raises(JobNotFound):
        offramp.restore(run_name)
    assert elsewhere._setup.address in caplog.text


def test_restore_needs_no_room_on_any_disk(run_name, monkeypatch):
    def on_a_full_disk(descriptor, *arguments, allocate=os.posix_fallocate):
        if "memfd:" not in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(descriptor, *arguments)

    submit(exporter := away(run=run_name), 7)
    spooled(exporter, run_name)
    monkeypatch.setattr(os, "posix_fallocate", on_a_full_disk)
    weights = offramp.restore(run_name, exporter._setup.address).state_dict
    assert weights["w"].add_(1).tolist() == [8]


def test_a_denied_run_holds_up_no_other(start_server, tmp_path):
    (tmp_path / "tokens").write_text("code team runs=ours-*\n")
    server = start_server("--tokens-file", tmp_path / "tokens")
    server.stop()
    for run in ("ours-1", "theirs", "ours-2"):
        submit(exporter := Exporter(server.address, run=run), 0)
        spooled(exporter, run)
    server.start()
    said = command("flush", "--address", server.address, "--token", "team", code=1)
    assert ("Sent 2 snapshot(s), 1 left" in said, "'theirs' is not among" in said) == (True, True)
    assert [status.run for status in Client(server.address).unsent()] == ["theirs"]


def test_best_and_download_tell_of_a_better_job_that_failed(client, run_name, caplog, tmp_path):
    with Exporter(run=run_name, monitor="quality") as exporter:
        submit(exporter, 0, metrics={"quality": 2})
        options = {"state_dict": {"w": torch.ones(1)}, "architecture": "not.allowed:net"}
        failed = [
            exporter.submit(None, torch.ones(1), step=step, metrics={"quality": step}, **options)
            for step in (1, 3)
        ]
    client.latest(run_name, wait=60)
    for find in (client.best, lambda run: command("download", f"{run}@best", tmp_path)):
        caplog.clear()
        find(run_name)
        assert [job.id in caplog.text for job in failed] == [True, False]
    assert "Warning: It is not clear whether" in command("download", f"{run_name}@best", tmp_path)


def test_a_download_replaces_an_earlier_export_and_nothing_else(run_name, tmp_path):
    def contents():
        return {str(path.relative_to(folder)) for path in folder.rglob("*")}

    with Exporter(run=run_name) as exporter:
        files = {"old/vocab.txt": b"a", "shared/old.txt": b"b"}
        model = torch.nn.Linear(2, 2)
        old = exporter.submit(model, torch.ones(1, 2), formats=["torchscript"], files=files)
        new = submit(exporter, 1)
    assert [job.wait(120).error for job in (old, new)] == [None, None]
    folder = old.download(tmp_path / "served")
    (folder / "shared/notes.txt").touch()
    old.download(folder, names=["weights.safetensors"])
    assert "model.pt" in contents()
    new.download(folder)
    assert contents() == {"manifest.json", "weights.safetensors", "shared", "shared/notes.txt"}


@pytest.mark.parametrize("own", [{"format": 1, "job_id": "earlier"}, {"name": "a web app"}])
def test_a_manifest_cannot_have_other_files_removed(run_name, tmp_path, own):
    (folder := tmp_path / "served").mkdir()
    (folder / "link").symlink_to(tmp_path)
    names = ["../outside", str(tmp_path / "outside"), "link/outside", "inside"]
    for name in names:
        (folder / name).touch()
    (folder / "manifest.json").write_text(json.dumps(own | {"files": {name: {} for name in names}}))
    with Exporter(run=run_name) as exporter:
        (job := submit(exporter, 0)).wait(60)
    job.download(folder)
    assert [(folder / name).exists() for name in names] == [True] * 3 + ["name" in own]


class Configured(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(2, 2)
        self.config = config

    def forward(self, x):
        return super().forward(x) * self.config["scale"]


def test_a_secret_that_was_copied_into_a_config_stays_behind(server, run_name, monkeypatch):
    secret = {"HF_TOKEN": "hf_" + "a1" * 17, "PGPASSWORD": "hunter2", "wandb_api_key": "k" * 300}
    secret |= {"DB_PASSWORD": "83920174", "LAB_KEY": "correcthorsebattery", "A_SECRET": "sh0rt\n"}
    harmless = {
        "A_TOKEN": "scale",
        "B_TOKEN": "weight",
        "PAD_TOKEN": "<pad>",
        "TEXT_KEY": "options",
    }
    for name, value in (secret | harmless).items():
        monkeypatch.setenv(name, value)
    config = {"scale": 2, "logins": [dict(secret)], "others": list(harmless.values())}
    config["url"] = f"https://me:{secret['HF_TOKEN']}@example.invalid"
    files = {"settings.json": json.dumps({"token": secret["HF_TOKEN"]}).encode()}
    model, before = Configured(config), pickle.dumps(config)
    with Exporter(run=run_name) as exporter:
        report = exporter.check(model, torch.ones(1, 2), formats=["torchscript"], files=files)
    assert (report.status.proof, report.withheld) == ("trainer", tuple(sorted(secret)))
    assert ("HF_TOKEN" in str(report), pickle.dumps(config)) == (True, before)
    sent = b"".join(path.read_bytes() for path in server.data_dir.glob("storage/chunks/*/*"))
    assert b"example.invalid" in sent
    assert not [name for name, value in secret.items() if value.encode() in sent]
