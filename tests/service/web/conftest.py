from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from offramp import Exporter
from tests.support import Server
from tests.support.page import Page

TOKENS = "read reader-secret\nnamed red-secret runs=red-* name=Red\n"
HOSTILE = "<script>document.title='taken'</script><img src=x>{{7*7}}"


class Faulty(nn.Module):
    def forward(self, x):
        print(HOSTILE)
        raise ValueError(HOSTILE)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server whose run `blue` has a job that succeeded and one that failed."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "tokens").write_text(TOKENS)
    flags = (
        "--tokens-file",
        folder / "tokens",
        "--web-listen",
        "127.0.0.1:0",
        "--log-level",
        "debug",
    )
    with Server(folder, *flags) as server:
        options = {"kwargs": {"x": torch.ones(2, 4)}, "name": HOSTILE, "formats": ["onnx"]}
        with Exporter(server.address, token=server.token, run="blue", monitor=HOSTILE) as exporter:
            failed = exporter.submit(Faulty(), step=1, metrics={HOSTILE: 2}, **options)
            options |= {
                "kwargs": {"input": torch.ones(2, 4)},
                "files": {"a.html": HOSTILE.encode()},
            }
            good = exporter.submit(nn.Linear(4, 2), step=2, metrics={HOSTILE: 1}, **options)
        assert [job.wait().state for job in (good, failed)] == ["SUCCEEDED", "FAILED"]
        url = server.events("serving the web page")[0]["url"]
        yield SimpleNamespace(server=server, url=url, good=good, failed=failed, hostile=HOSTILE)
    assert not [word for word in ("-secret", server.token, "Traceback") if word in server.log]


@pytest.fixture
def visit():
    """`visit(url, token=None)` gives a `Page`."""
    with ExitStack() as stack:

        def visit(url, token=None, **options):
            page = stack.enter_context(Page(url, **options))
            return page.sign_in(token) if token else page

        yield visit
