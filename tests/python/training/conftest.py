import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The models are too small to share out, and a forked process cannot use its parent's pool."""
    torch.set_num_threads(1)
