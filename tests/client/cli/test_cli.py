import json
import runpy
import subprocess
import sys
from html.parser import HTMLParser
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from google.protobuf import text_format

from offramp import Exporter, JobStatus
from offramp.cli import main
from tests.client.models import Broken, succeeded, tiny

HOSTILE = "[red]<script>alert(1)</script>"


def offramp(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if "--json" in words else result.output


@pytest.fixture(scope="module")
def run(server):
    """A run with a best, a failed and a latest job."""
    name, x = "command-line", torch.ones(2, 4)
    with Exporter(server.address, token=server.token, run=name, monitor="loss") as exporter:
        best, failed, latest = (
            exporter.submit(
                model, x, step=step, metrics={"loss": loss}, name=HOSTILE, dynamic_axes="batch"
            )
            for step, (model, loss) in enumerate(
                [(tiny(), 1), (Broken(), float("nan")), (tiny(), 2)]
            )
        )
    failed.wait(200)
    return SimpleNamespace(name=name, best=succeeded(best), failed=failed, latest=succeeded(latest))


pytestmark = pytest.mark.usefixtures("client")


def test_help_and_the_clients_commands_do_not_import_torch(run):
    script = """if True:
        import sys
        from offramp.cli import main
        for words in (["--help"], ["push", "--help"], ["serve", "--help"], ["runs"], ["flush"]):
            try:
                main(words)
            except SystemExit as exit:
                assert not exit.code
        assert "torch" not in sys.modules
    """
    assert "download" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_json_has_the_fields_of_a_status(run):
    shown = json.loads(offramp("status", f"{run.name}@best", "--json"))
    assert list(shown) == list(JobStatus.__dataclass_fields__)
    assert (shown["id"], shown["state"], shown["metrics"]) == (
        run.best.id,
        "SUCCEEDED",
        {"loss": 1},
    )
    listed = json.loads(offramp("list", run.name, "--last", 2, "--json"))
    assert [status["id"] for status in listed] == [run.failed.id, run.latest.id]


def test_exit_codes_tell_success_failure_and_wrong_usage(run):
    offramp("wait", run.latest.id)
    assert "the user's own" in offramp("wait", run.failed.id, code=1)
    offramp("status", run.failed.id, code=1)
    assert "no-such-job" in offramp("status", "no-such-job", code=1)
    assert "rejected the token" in offramp("runs", "--token", "wrong", code=1)
    assert "run's name" in offramp("list", "../x", code=2)
    offramp("status", code=2)
    offramp("frobnicate", code=2)


def test_users_text_stays_text_in_a_terminal(run):
    status = offramp("status", run.failed.id, code=1)
    for output in (status, offramp("list", run.name)):
        assert HOSTILE in output
    for output in (status, offramp("logs", run.failed.id)):
        assert r"\x1b[31m" in output
        assert "\x1b" not in output


def test_listings_show_the_run_and_its_worker(run):
    assert "@best" in next(line for line in offramp("list").splitlines() if run.best.id in line)
    assert "2 succeeded, 1 failed" in offramp("runs")
    assert torch.__version__ in offramp("workers")


def test_watch_prints_each_change(run):
    command = [sys.executable, "-m", "offramp", "list", run.name, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            states = [json.loads(watcher.stdout.readline())["state"] for _ in range(3)]
            assert states == ["SUCCEEDED", "FAILED", "SUCCEEDED"]
            offramp("retry", run.failed.id)
            assert json.loads(watcher.stdout.readline())["id"] == run.failed.id
        finally:
            watcher.terminate()
    assert run.failed.wait(200).attempts == 2


def test_download_writes_the_files_and_fails_for_a_failed_job(run, tmp_path):
    offramp("download", f"{run.name}@latest", tmp_path / "good")
    assert (tmp_path / "good" / "model.onnx").read_bytes() == run.latest.read("model.onnx")
    offramp("download", run.failed.id, tmp_path / "bad", code=1)
    assert (tmp_path / "bad" / "weights.safetensors").exists()


def test_the_triton_layout_parses_under_tritons_schema(run, tmp_path):
    for job in (run.best, run.latest):
        offramp("download", job.id, tmp_path, "--layout", "triton")
    home = tmp_path / run.name
    assert sorted(path.name for path in home.iterdir()) == ["1", "2", "config.pbtxt"]
    assert (home / "2" / "model.onnx").read_bytes() == run.latest.read("model.onnx")

    # By its path, since the package around it insists on a grpcio of its own choosing.
    package = Path(find_spec("tritonclient").origin).parent
    schema = SimpleNamespace(**runpy.run_path(package / "grpc" / "model_config_pb2.py"))
    config = text_format.Parse((home / "config.pbtxt").read_text(), schema.ModelConfig())
    ports = [(port.name, port.data_type, port.dims) for port in (*config.input, *config.output)]
    assert ports == [("input", schema.TYPE_FP32, [-1, 4]), ("output", schema.TYPE_FP32, [-1, 3])]
    assert (config.name, config.platform) == (run.name, "onnxruntime_onnx")


def test_triton_gets_a_scalar_as_one_element_and_no_reshape(run_name, tmp_path):
    with Exporter(run=run_name) as exporter:
        job = exporter.submit(torch.nn.ReLU(), torch.tensor(2.0), formats=["onnx"])
    offramp("download", succeeded(job).id, tmp_path, "--layout", "triton")
    config = (tmp_path / run_name / "config.pbtxt").read_text()
    assert (config.count("dims: [1]"), "reshape" in config.replace(run_name, "")) == (2, False)


def test_the_report_is_one_page_in_which_users_text_is_text(run, tmp_path):
    tags, texts = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        handle_data = staticmethod(texts.append)

    offramp("report", run.name, "-o", tmp_path / "page.html")
    Page().feed((tmp_path / "page.html").read_text())
    assert not {"script", "b"} & set(tags)
    assert tags.count("svg") == 2
    assert {HOSTILE, "best: 1", "tolerance", "torchscript"} <= set(texts)
    assert any("<b>mistake</b>" in text for text in texts)
    offramp("report", "no-such-run", code=1)


def test_pins_and_aliases_guard_a_job_against_deletion(client, run_name):
    with Exporter(run=run_name) as exporter:
        job = succeeded(exporter.submit(tiny(), formats=()))
    assert "SUCCEEDED" in offramp("cancel", job.id)
    offramp("alias", job.id, "production")
    offramp("pin", f"{run_name}@production")
    offramp("delete", job.id, code=1)
    offramp("unalias", f"{run_name}@production")
    assert "pinned" in offramp("delete", job.id, code=1)
    offramp("unpin", job.id)
    offramp("delete", f"{run_name}@latest")
    assert client.jobs(run_name) == []
