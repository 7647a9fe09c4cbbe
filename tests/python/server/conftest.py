import pytest
from chat_templates import TEMPLATES
from scripted_model import write_model
from server_process import Server


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Serves the model that recites, with a template like Qwen3's."""
    folder = write_model(tmp_path_factory.mktemp("scripted"), TEMPLATES["hermes"])
    with Server(folder, "--model", folder, "--max-body", "1MB", "--memory", "64MB", "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.log and "unexpected" not in server.log


@pytest.fixture(scope="session")
def default(tmp_path_factory):
    """Serves the bundled model, one request at a time and with one place in the queue."""
    options = ["--max-batch", 1, "--max-queue", 1, "--heartbeat", 0.02, "--memory", "1GB"]
    with Server(tmp_path_factory.mktemp("default"), *options) as server:
        yield server
        assert "Traceback" not in server.log and "unexpected" not in server.log
