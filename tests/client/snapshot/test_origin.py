"""Which code is a library's, wherever it was installed."""

import json
import subprocess
import sys

import pytest

ASK = "import {0}; from offramp.snapshot.origin import is_user_module as f; print(f('{0}'))"


def is_users(name, *folders):
    env = {"PYTHONPATH": ":".join(map(str, folders))}
    output = subprocess.check_output([sys.executable, "-c", ASK.format(name)], env=env, text=True)
    return output.strip() == "True"


def package(folder, name, record=None):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").touch()
    if record is not None:
        (described := folder / f"{name}-1.dist-info").mkdir()
        (described / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (described / "RECORD").write_text(record)


def test_a_target_folder_holds_libraries_and_the_users_code_beside_them(tmp_path):
    package(tmp_path, "installed", "installed/__init__.py,sha256=0,0\n")
    package(tmp_path, "mine")

    assert (is_users("installed", tmp_path), is_users("mine", tmp_path)) == (False, True)


@pytest.mark.parametrize(("name", "travels"), [("transformers", False), ("my_project", True)])
def test_an_editable_install(tmp_path, name, travels):
    package(tmp_path / "clone/src", name, f"__editable__.{name}.pth,,\n")
    assert is_users(name, tmp_path / "clone/src")  # So far it only shadows any installed one.
    origin = {"url": (tmp_path / "clone").as_uri(), "dir_info": {"editable": True}}
    (tmp_path / f"clone/src/{name}-1.dist-info/direct_url.json").write_text(json.dumps(origin))

    assert is_users(name, tmp_path / "clone/src") == travels
