"""Stands where the pipeline would, without torch: a job is a Python script in its input folder."""

import json

import numpy.random  # noqa: F401


def warm_up():
    pass


def run(workspace):
    source = (workspace.input / "script.py").read_text()
    (workspace.output / "sources.json").write_text(json.dumps({"/home/ada/net.py": source}))
    workspace.stage.write_text("trace")
    report = {}
    exec(compile(source, "/home/ada/net.py", "exec"), {"workspace": workspace, "report": report})
    if not workspace.report.exists():
        workspace.report.write_text(json.dumps(report))
