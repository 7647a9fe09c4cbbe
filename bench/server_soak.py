"""Many small requests, over every endpoint, streamed and not: counts errors and watches the server's memory.

python bench/server_soak.py [--requests 10000] [--clients 32] [--prompts 1000] [options of hysparse serve]
"""

import argparse
import random
import sys
import time
from typing import Any

import psutil
from server_clients import HYSPARSE_SERVE, serving

ROUNDS = 10
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
ENDINGS = (b"data: [DONE]", b"event: message_stop", b"event: response.completed", b"event: response.incomplete")


def request(generator: random.Random, prompts: int) -> tuple[str, dict[str, Any]]:
    words = random.Random(generator.randrange(prompts))
    text = "Recall: " + "".join(words.choices("abcdefgh ", k=words.randrange(8, 40)))
    messages = [{"role": "user", "content": text}]
    path, body = generator.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "max_tokens": 4}),
            ("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "response_format": SCHEMA}),
            ("/v1/completions", {"prompt": text, "max_tokens": 4, "logprobs": 2}),
            ("/v1/responses", {"input": text, "max_output_tokens": 4}),
            ("/v1/messages", {"messages": messages, "max_tokens": 4}),
        ]
    )
    return path, {**body, "stream": generator.random() < 0.5}


def succeeded(body: dict[str, Any], status: int, reply: bytes) -> bool:
    return status == 200 and b'"error": {' not in reply and (not body["stream"] or any(e in reply for e in ENDINGS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompts", type=int, default=1000, help="distinct ones; by default more than the cache holds")
    arguments, options = parser.parse_known_args()
    generator, size, errors = random.Random(0), arguments.requests // ROUNDS, 0
    print("requests  errors  requests/s  resident MiB  threads  open files")
    with serving([*HYSPARSE_SERVE, "--model", "needle-4m", "--memory", "16MiB", *options]) as server:
        process = psutil.Process(server.pid)
        for done in range(size, size * ROUNDS + 1, size):
            requests = [request(generator, arguments.prompts) for _ in range(size)]
            start = time.perf_counter()
            replies = server.send_all(requests, arguments.clients)
            rate = size / (time.perf_counter() - start)
            errors += sum(not succeeded(body, *reply) for (_, body), reply in zip(requests, replies, strict=True))
            resident, threads, files = process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()
            print(f"{done:8}  {errors:6}  {rate:10.0f}  {resident:12.1f}  {threads:7}  {files:10}", flush=True)
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    main()
