import pytest

from tests.client.models import uploaders


@pytest.fixture(scope="module", autouse=True)
def _no_uploader_left():
    """One that lingers for a server that is down would be counted by later tests."""
    yield
    for uploader in uploaders():
        uploader.kill()
