"""What a job leaves behind is checked, also where the kernel would have let it make anything."""

import json
import os

import pytest

from offramp_service.sandbox import output
from tests.service.sandbox.scripts import workspace_for

KEY = "ab" * 32


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "secret").write_text("{}")
    return workspace_for("", tmp_path)


def read(workspace, **report):
    workspace.report.write_text(json.dumps(report))
    return output.read_report(workspace)


@pytest.mark.parametrize(
    "plant",
    [os.symlink, os.link, lambda _, at: os.mkfifo(at), lambda _, at: at.mkdir(), lambda *_: None],
    ids=["symbolic link", "hard link", "pipe", "folder", "nothing"],
)
def test_only_plain_files_pass(workspace, tmp_path, plant):
    plant(tmp_path / "secret", workspace.output / "model.onnx")
    plant(tmp_path / "secret", workspace.new_graph / f"{KEY}.graph")
    (workspace.new_graph / f"{KEY}.json").touch()
    for report in ({"artifacts": ["model.onnx"]}, {"graph_keys": [KEY]}):
        with pytest.raises(output.InvalidOutput, match="not a plain file"):
            read(workspace, **report)


def test_the_graphs_folder_cannot_be_a_link(workspace, tmp_path):
    for end in ("graph", "json"):
        (tmp_path / f"{KEY}.{end}").touch()
    workspace.new_graph.rmdir()
    workspace.new_graph.symlink_to(tmp_path)
    with pytest.raises(output.InvalidOutput, match="link"):
        read(workspace, graph_keys=[KEY])


@pytest.mark.parametrize("plant", [os.symlink, lambda _, at: os.mkfifo(at)], ids=["link", "pipe"])
def test_the_report_and_the_stage_are_never_read_through_a_special_file(workspace, tmp_path, plant):
    plant(tmp_path / "secret", workspace.report)
    with pytest.raises(output.InvalidOutput, match="plain file"):
        output.read_report(workspace)
    (tmp_path / "secret").write_text("convert")
    plant(tmp_path / "secret", workspace.stage)
    assert output.read_stage(workspace, otherwise="rebuild") == "rebuild"


@pytest.mark.parametrize(
    "script",
    [
        "report['artifacts'] = ['../input/script.py']",
        "report['artifacts'] = ['weights.safetensors']",
        "report['graph_keys'] = ['../../input/script']",
        "report['warnings'] = ['x' * 2**23]",
        "report['timings'] = 'soon'",
        "workspace.report.write_bytes(b'\\xff')",
        """workspace.report.write_text('{"details": {"a": ' + '[' * 10**5)""",
    ],
)
def test_a_forged_report_fails_the_job(run, script):
    report = run(script).report
    assert report.failure.code == "invalid_output"
    assert report.artifacts == ()


def test_a_report_is_cut_down_to_size(workspace):
    report = read(
        workspace,
        failure={"code": "x" * 100, "message": "begin\0" + "x" * 10**6 + "end"},
        stage="publish",
        warnings=["w"] * 1000,
        timings={"queue": 1, "trace": -1, "convert": 2},
    )
    assert report.failure.code == "failed"
    assert report.failure.message.startswith("beginx")
    assert report.failure.message.endswith("xend")
    assert len(report.failure.message) < output.MAX_TEXT + 10
    assert (report.stage, report.timings) == ("", {"convert": 2})
    assert len(report.warnings) == output.MAX_WARNINGS


def test_nothing_is_left_but_what_the_report_names(sandbox, tmp_path):
    script = f"""
        import os
        for name in ("model.pt", "model.onnx", "graph/{KEY}.graph", "graph/{KEY}.json", "graph/x"):
            (workspace.output / name).write_text("")
        report.update(artifacts=["model.pt"], graph_keys=["{KEY}"])
        for _ in range(1200):
            os.mkdir("d")
            os.chdir("d")
    """
    workspace = workspace_for(script, tmp_path)
    assert sandbox.run(workspace, lambda stage: True).report.failure is None
    left = {str(path.relative_to(workspace.output)) for path in workspace.output.rglob("*")}
    assert left == {"model.pt", "graph", f"graph/{KEY}.graph", f"graph/{KEY}.json"}
