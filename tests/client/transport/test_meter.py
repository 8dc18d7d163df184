import io
import sys

import pytest

from offramp.transport import meter
from offramp.transport.meter import Meter


def test_a_short_transfer_shows_nothing(capsys):
    with Meter("uploading", 10) as shown:
        shown.advance(10)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("is_terminal", "text"), [(False, "2 of 4 MB\n"), (True, "2.0/4.0 MB")])
def test_a_long_one_shows_a_line_in_a_log_and_a_bar_on_a_terminal(monkeypatch, is_terminal, text):
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    monkeypatch.setattr(errors, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(meter, "_BAR_AFTER_SECONDS", 0)
    monkeypatch.setattr(meter, "_LINE_SECONDS", 0)
    with Meter("uploading", 4_000_000) as shown:
        shown.advance(2_000_000)
    assert "Offramp: uploading" in errors.getvalue()
    assert text in errors.getvalue()


@pytest.mark.parametrize("stream", [None, object(), io.BytesIO()])
def test_an_odd_standard_error_does_not_end_a_transfer(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(meter, "_BAR_AFTER_SECONDS", 0)
    monkeypatch.setattr(meter, "_LINE_SECONDS", 0)
    with Meter("uploading", 10) as shown:
        shown.advance(4)
    assert shown.done == 4
