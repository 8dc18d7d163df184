"""The uploader's watch over delivered jobs, against the real handlers."""

from types import SimpleNamespace

from offramp.errors import ServerUnavailable
from offramp.upload.submission import Submission
from offramp.upload.uploader.watcher import Watcher
from tests.service.inprocess import BROKEN, RUN, Service


def watcher_of(answer):
    calls, notices = [], []

    def call(method, request, timeout):
        calls.append(method)
        return answer(method, request)

    link = SimpleNamespace(send=notices.append)
    return Watcher(SimpleNamespace(call=call), link), calls, notices


def test_the_newest_job_s_failure_is_reported_by_one_short_look_at_a_long_queue(tmp_path):
    service = Service(tmp_path)
    service.start()
    watcher, calls, notices = watcher_of(service.send)
    for step in range(20):
        job = service.submit(step, files=BROKEN)
        watcher.watch(Submission(job.id, "", RUN, step, step=step))
    assert service.work(1) == [19]
    calls.clear()
    watcher.look()
    service.stop()
    (failure,) = (notice.text for notice in notices if getattr(notice, "is_error", False))
    assert "step 19) FAILED" in failure
    assert len(calls) < 10


def test_a_server_that_is_down_does_not_hold_up_each_new_job():
    def refuse(method, request):
        raise ServerUnavailable("down")

    watcher, calls, _ = watcher_of(refuse)
    for step in range(20):
        watcher.watch(Submission(f"job-{step}", "", RUN, step))
    assert len(calls) == 1
