"""How fast oversized requests are refused, in how much memory, and how long /health waits meanwhile.

python bench/server_limits.py [options of hysparse serve]
"""

import contextlib
import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from server_clients import HOST, HYSPARSE_SERVE, serving

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def said(content: Any, role: str = "user") -> dict[str, Any]:
    return {"role": role, "content": content}


REQUESTS = {
    "31 MB of text": (CHAT, {"messages": [said("some words 1 " * 2_400_000)]}),
    "31 MB in a reply": (CHAT, {"messages": [said("a"), said("some words 1 " * 2_400_000, "assistant"), said("a")]}),
    "31 MB in a tool": (
        CHAT,
        {"messages": [said("a")], "tools": [{"function": {"name": "f", "description": "a b " * 7_800_000}}]},
    ),
    "31 MB of prompt": (COMPLETIONS, {"prompt": "<|im_end|>" * 3_100_000}),
    "900,000 messages": (CHAT, {"messages": [said("a")] * 900_000}),
    "32,000 messages": ("/v1/messages", {"messages": [said("a b c"), said("d e f", "assistant")] * 16_000}),
    "100,000 parts": (CHAT, {"messages": [said([{"type": "text", "text": "a b"}] * 100_000)]}),
    "a million bad ids": (COMPLETIONS, {"prompt": [-1] * 1_000_000}),
    "two million ids": (COMPLETIONS, {"prompt": [1] * 2_000_000}),
    "a reply of a million log-probabilities": (
        COMPLETIONS,
        {"prompt": list(range(100)) * 80, "echo": True, "logprobs": 128, "max_tokens": 1},
    ),
}


def send(port: int, path: str, body: bytes) -> tuple[int, float]:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=300)) as connection:
        start = time.perf_counter()
        connection.request("POST", path, body, {"content-type": "application/json"})
        response = connection.getresponse()
        response.read()
        return response.status, time.perf_counter() - start


def main() -> None:
    print(f"{'request':38}  status  seconds  added MB  longest /health")
    with serving([*HYSPARSE_SERVE, *sys.argv[1:]]) as server, ThreadPoolExecutor(2) as client:
        process = psutil.Process(server.pid)
        for name, (path, fields) in REQUESTS.items():
            before = peak = process.memory_info().rss
            reply, longest = client.submit(send, server.port, path, json.dumps(fields).encode()), 0.0
            while not reply.done():
                health = client.submit(server.is_healthy)
                start = time.perf_counter()
                while not health.done():
                    peak = max(peak, process.memory_info().rss)
                    time.sleep(0.005)
                longest = max(longest, time.perf_counter() - start)
            status, seconds = reply.result()
            print(f"{name:38}  {status:6}  {seconds:7.2f}  {(peak - before) / 1e6:8.0f}  {longest:15.2f}", flush=True)


if __name__ == "__main__":
    main()
