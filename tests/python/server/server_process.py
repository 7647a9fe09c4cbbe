"""A real `hysparse serve` on a free loopback port, and the official clients for it."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from hysparse.options import BUNDLED_MODEL

KEY = "test-key"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def ask(text, role="user"):
    return [{"role": role, "content": text}]


def reshaped(folder, **config):
    """The options that serve the bundled model's tokenizer with random weights of another shape."""
    model = shutil.copytree(BUNDLED_MODEL, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((model / "config.json").read_bytes()) | {"kv_bridge": {}, "mtp_boundary": None} | config
    (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return ["--model", model, "--random-weights", "--threads", 1]


class Server:
    def __init__(self, folder, *options, keys=(KEY,)):
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        command = [sys.executable, "-m", "hysparse", "serve", "--port", "0", "--device", "cpu"]
        command += [f"--api-key={key}" for key in keys]
        command += [] if "--model" in options else ["--model", "needle-4m"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([*command, *map(str, options)], stdout=log, stderr=log)

    def __enter__(self):
        try:
            self.url = wait_until(self._address, 300)
        except BaseException:
            self.process.kill()
            raise
        # Strict validation holds every reply to the SDK's own types.
        settings = {"api_key": KEY, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.openai.close()
        self.anthropic.close()

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Listening on (\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def chat(self, messages, **fields):
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model="any", prompt=prompt, **fields)

    def open(self, path, body=None, key=KEY, method=None, **headers):
        """For what the SDKs would not send, or would hide."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"} | headers
        try:
            return urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=60
            )
        except urllib.error.HTTPError as response:
            return response

    def send(self, path, body=None, key=KEY, **headers):
        with self.open(path, body, key, **headers) as response:
            return response.status, json.load(response)

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"hysparse_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
