from contextlib import closing

import pytest
import torch

from tests.export.apart import Apart


@pytest.fixture(scope="session")
def apart():
    with closing(Apart()) as jobs:
        yield jobs


@pytest.fixture(autouse=True)
def _one_thread_and_a_seed():
    """The models are too small to gain from threads, which only spin on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
