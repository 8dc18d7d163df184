import pytest

from offramp_export.formats.onnx import convert
from offramp_export.formats.onnx.translations import TRANSLATIONS


@pytest.fixture
def only_route(monkeypatch):
    """Leaves one route to ONNX, as if the others had lost."""
    routes = dict(convert.ROUTES)
    return lambda name: monkeypatch.setattr(convert, "ROUTES", {name: routes[name]})


@pytest.fixture
def stock(monkeypatch, only_route):
    """Brings back the exporter's own translation of an operator, with its fault."""
    only_route("dynamo")
    return lambda name: monkeypatch.delitem(TRANSLATIONS, name)
