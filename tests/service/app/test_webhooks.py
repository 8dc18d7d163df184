import base64
import secrets
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook

from offramp_service.base.errors import BadSetting
from offramp_service.base.settings import ServeSettings, load
from offramp_service.db import outbox
from tests.support import eventually
from tests.support.http import serving

SECRET = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
ENV = {"OFFRAMP_WEBHOOK_SECRET": SECRET, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@contextmanager
def receiver(status=200, *, hangs=False):
    """Its `seen` has each request's id, its payload if the signature holds, and the answer."""
    state, released = SimpleNamespace(status=status, seen=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            payload, status = Webhook(SECRET).verify(body, dict(self.headers)), state.status
            state.seen.append((self.headers["webhook-id"], payload, status))
            released.wait(60 * hangs)
            self.send_response(status)
            self.end_headers()

    with serving(Handler) as url:
        state.url = f"{url}/hook?key=in-the-url"
        yield state
        released.set()


def test_a_receiver_that_hangs_delays_no_export_and_no_other(start_server, connect):
    with receiver(hangs=True) as dead, receiver() as alive:
        server = start_server("--webhook", dead.url, "--webhook", alive.url, env=ENV)
        jobs = [connect(server).export("run", step=step, name="<é>") for step in range(6)]
        eventually(lambda: len(alive.seen) == 12)
        assert len(dead.seen) == 4  # Not one of those has timed out yet.

    payloads = sorted((each[1] for each in alive.seen), key=lambda each: each["data"]["sequence"])
    assert [each["type"] for each in payloads] == ["job.succeeded", "alias.moved"] * 6
    assert [each["data"]["job"]["id"] for each in payloads[::2]] == [job.id for job in jobs]
    assert payloads[0]["data"]["job"]["name"] == "<é>"


@pytest.mark.parametrize("is_cluster", [False, True])
def test_retries_survive_a_kill(request, start_server, start_worker, connect, is_cluster):
    shared = request.getfixturevalue("cluster_env") if is_cluster else {}
    with ExitStack() as stack:
        hook = stack.enter_context(receiver(503))
        env = shared | ENV | {"OFFRAMP_WEBHOOK": hook.url}
        server = start_server("--workers", int(not is_cluster), env=env)
        if is_cluster:
            start_worker(env=shared)
        connect(server).export("run")
        eventually(lambda: len(hook.seen) >= 4)
        server.kill()
        hook.status = 204
        server.start()
        refused = {name for name, _, _ in hook.seen}
        eventually(lambda: {name for name, _, status in hook.seen if status == 204} == refused)

    assert len(refused) == 2
    assert "in-the-url" not in server.log
    assert "Traceback" not in server.log


def test_an_attempt_that_died_with_its_process_is_noticed(backend):
    box, delivery = backend.database.queue.outbox, outbox.Delivery("receiver", 7)
    with backend.database.write() as tx:
        box.add(tx.connection, delivery)
        taken = "UPDATE workflow_status SET status = 'PENDING', started_at_epoch_ms = ?"
        tx.connection.exec_driver_sql(taken, (int(tx.now * 1000),))

    assert box.ended(tx.now + 1, 1000) == {}
    assert box.ended(tx.now + 60, 1000) == {delivery: False}


@pytest.mark.parametrize(
    ("url", "secret", "cause"),
    [
        ("https://a.example/x", None, "needs OFFRAMP_WEBHOOK_SECRET"),
        ("https://a.example/x", "hunter2", "base64"),
        ("a.example/x", SECRET, "http://"),
    ],
    ids=["no secret", "a password", "no scheme"],
)
def test_a_webhook_that_cannot_work_stops_the_start(url, secret, cause):
    with pytest.raises(BadSetting, match=cause):
        load(ServeSettings, {"webhook": (url,), "webhook_secret": secret})


def test_the_variable_holds_several_urls(monkeypatch):
    urls = ["https://a.example/x?ids=1,2", "http://b.example", "https://c.example"]
    monkeypatch.setenv("OFFRAMP_WEBHOOK", f"{urls[0]},{urls[1]}, {urls[2]}\n")
    settings = load(ServeSettings, {"webhook": (), "webhook_secret": SECRET})
    assert [each.get_secret_value() for each in settings.webhook] == urls
