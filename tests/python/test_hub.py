"""Hub ids and the default model, through the Hub's own client and a stand-in for its server."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gguf_files import vocabulary_settings, write_llama

from hysparse.options import DEFAULT_MODEL

COMMIT = "1" * 40
MESSAGE = "The key for a is 7.\nWhat is the key for a?"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        name = path.rpartition("/")[2]
        if "/owner/gated" in path or "/v9" in path:
            code = "GatedRepo" if "gated" in path else "RevisionNotFound"
            return self.answer(b"", 401 if "gated" in path else 404, {"X-Error-Code": code})
        self.server.paths.append(path)
        if not any(f"/{model}/" in f"{path}/" for model in ("owner/model", DEFAULT_MODEL)):
            return self.answer(b"", 404)
        if "/resolve/" in path:
            self.server.sent |= {name} if self.command == "GET" and "Range" not in self.headers else set()
            return self.answer(files[name])
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        about = {"id": "owner/model", "sha": COMMIT, "siblings": listed}
        return self.answer(json.dumps(listed if "/tree/" in path else about).encode())

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model_copy, tmp_path):
    """Publishes `model_copy` as owner/model, and as the default model."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.sent, server.paths = model_copy, set(), []
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        variables |= {"HF_HUB_CACHE": str(tmp_path / "home/hub"), "HF_HUB_ETAG_TIMEOUT": "10"}

        def run(*arguments, before="", **more):
            program = f"from hysparse import _native, cli\n{before}\ncli.main()"
            command = [sys.executable, "-c", program, "run", MESSAGE, "--device", "cpu", *arguments]
            return subprocess.run(command, env=os.environ | variables | more, capture_output=True, text=True)

        server.run = run
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_default_model_is_announced_once_and_then_needs_no_network(hub):
    needed = {file.name for file in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (hub.folder / name).write_text("unwanted")
    first = hub.run()
    assert first.stdout == "The key for a is 7.\n", first.stderr
    assert first.stderr.startswith(f"Downloading {DEFAULT_MODEL}, 8.76 MB") and "100%" in first.stderr
    assert hub.sent == needed
    online = hub.run()
    hub.shutdown()
    hub.server_close()
    for later in (online, hub.run()):
        assert later.stdout == first.stdout
        assert later.stderr.startswith("Read ") and later.stderr.count("\n") == 1


def test_without_a_network_it_says_what_to_do(hub):
    done = hub.run(HF_HUB_OFFLINE="1")
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "could not be downloaded" in done.stderr and "--model needle-4m" in done.stderr


def test_a_model_that_cannot_fit_is_not_downloaded(hub):
    done = hub.run(before="_native.free_memory = lambda options: 4_000_000")
    assert "was not downloaded" in done.stderr and "--quantize int4" in done.stderr and "int8" not in done.stderr
    assert hub.sent == {"config.json"}


def test_an_unsupported_family_is_refused_before_its_weights_come(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "mamba" in hub.run("--model", "owner/model").stderr
    assert hub.sent == {"config.json"}


def test_an_unknown_id_is_named(hub):
    done = hub.run("--model", "owner/typo")
    assert done.returncode == 1 and "owner/typo is not a folder" in done.stderr and "404" in done.stderr


def test_a_gated_model_says_to_log_in(hub):
    assert "hf auth login" in hub.run("--model", "owner/gated").stderr


def test_a_revision_can_be_pinned(hub):
    assert hub.run("--model", "owner/model", "--revision", "v1").returncode == 0
    assert any(path.endswith("/v1") for path in hub.paths) and not any("/main" in path for path in hub.paths)
    assert "has no revision v9" in hub.run("--model", "owner/model", "--revision", "v9").stderr


@pytest.fixture
def gguf_hub(hub):
    """owner/model has only GGUF files, one of them split."""
    for file in hub.folder.iterdir():
        file.unlink()
    tokenizer = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}, "added_tokens": []}
    settings = vocabulary_settings(tokenizer, "gpt-2") | {"tokenizer.chat_template": "a"}
    write_llama(hub.folder / "m-Q4_K_M.gguf", ["Q4_K"], settings=settings, split_max_tensors=6)
    for name, kind in {"m-UD-Q4_K_XL": "Q4_K", "m.Q8_0": "Q8_0", "m-IQ2_XS": "IQ2_XS", "mmproj-F16": "Q8_0"}.items():
        write_llama(hub.folder / f"{name}.gguf", [kind], settings=settings)
    return hub


def test_a_tag_fetches_its_files_alone_and_then_needs_no_network(gguf_hub):
    arguments = ("--model", "owner/model:q4_k_m", "--max-tokens", "2")
    first = gguf_hub.run(*arguments)
    assert first.stdout.startswith("aa"), first.stderr
    assert gguf_hub.sent == {"m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"}
    assert gguf_hub.run(*arguments, HF_HUB_OFFLINE="1").stdout == first.stdout


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("owner/model", "owner/model:CHOICE, with one of IQ2_XS, Q4_K_M, UD-Q4_K_XL, Q8_0\n"),
        ("hf.co/owner/model:Q4_K", "has no Q4_K model"),
        ("owner/model:IQ2_XS", "owner/model:m-IQ2_XS.gguf: tensor token_embd.weight has the type IQ2_XS"),
        ("owner/model:Q4_K_XL", "was not downloaded"),
    ],
)
def test_a_gguf_that_cannot_run_is_not_downloaded(gguf_hub, model, cause):
    assert cause in gguf_hub.run("--model", model, before="_native.free_memory = lambda options: 1000").stderr
    assert not gguf_hub.sent


def test_a_repository_of_pickles_is_named(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert "only as PyTorch pickles" in hub.run("--model", "owner/model").stderr
