from contextlib import ExitStack, closing

import pytest

from tests.service.sandbox.scripts import open_sandbox, workspace_for


@pytest.fixture
def make_sandbox(monkeypatch):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(open_sandbox(monkeypatch, **options)))


@pytest.fixture(scope="module")
def sandbox():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OFFRAMP_TOKEN", "a-made-up-token")
        sandbox = open_sandbox(monkeypatch)
        sandbox.start()
    with closing(sandbox):
        yield sandbox


@pytest.fixture
def run(sandbox, tmp_path):
    def run(script, on=sandbox):
        return on.run(workspace_for(script, tmp_path), lambda stage: True)

    return run
