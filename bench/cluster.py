"""A cluster on this machine beside a single engine, with the bundled model and one thread for each process.

python bench/cluster.py prefill trace
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from cpu_measure import print_ratio
from server_clients import HYSPARSE_SERVE, Server, serving

from hysparse import Engine

SERVE = [*HYSPARSE_SERVE, "--model", "needle-4m", "--device", "cpu", "--threads", "1"]
AGENTS = 8
TURNS = 12
AGENT_CONTEXT = 16384
SYSTEM_PROMPT = 2048


class Prompts:
    """Random ids, the same in every run."""

    def __init__(self, engine: Engine) -> None:
        self.random = random.Random(0)
        self._vocabulary = range(engine.info.vocab_size)

    def make(self, length: int) -> list[int]:
        return self.random.choices(self._vocabulary, k=length)


def agent_trace(prompts: Prompts, context: int, turns: int) -> Iterator[list[int]]:
    """The session of `hysparse bench trace`."""
    history, whole = [prompts.make(context // 32)], []
    for _ in range(turns):
        history += [prompts.make(48), prompts.make(prompts.random.randint(context // 16, context * 3 // 16))]
        whole.append(len(history) - 1)
        if sum(map(len, history)) >= context:
            while whole and sum(map(len, history)) > context * 3 // 4:
                history[whole.pop(0)] = prompts.make(48)
        yield [token for part in history for token in part]


def complete(server: Server, prompts: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """Sends them all at once, and asks each for one token."""
    requests = [("/v1/completions", {"prompt": list(each), "max_tokens": 1, "logprobs": 0}) for each in prompts]
    replies = server.send_all(requests, len(requests))
    if failures := [body for status, body in replies if status != 200]:
        sys.exit(failures[0].decode())
    return [json.loads(body) for _, body in replies]


def first_token_seconds(server: Server, prompt: Sequence[int]) -> float:
    start = time.perf_counter()
    (reply,) = complete(server, [prompt])
    seconds = time.perf_counter() - start
    print(f"{seconds:.2f} s, log-probability {reply['choices'][0]['logprobs']['token_logprobs'][0]}", flush=True)
    return seconds


def prefill(prompts: Prompts, _: int) -> None:
    prompt = prompts.make(2**20)
    with serving(SERVE) as single, serving([*SERVE, "--replicas", "1", "--prefill-workers", "2"]) as cluster:
        for server in single, cluster:
            complete(server, [prompts.make(4096)])
        seconds = [first_token_seconds(server, prompt) for server in (single, cluster)]
    print_ratio("First token after 1M: one engine, two workers", seconds, "s")


def trace(prompts: Prompts, bytes_per_token: int) -> None:
    """The replicas share the single engine's memory, so one of them alone could not hold the agents' contexts."""
    system = prompts.make(SYSTEM_PROMPT)
    agents = [[system + turn for turn in agent_trace(prompts, AGENT_CONTEXT, TURNS)] for _ in range(AGENTS)]
    rounds = [prompts.random.sample(turns, AGENTS) for turns in zip(*agents, strict=True)]
    memory, hits = 2 * AGENTS * AGENT_CONTEXT * bytes_per_token, []
    for options in ["--replicas", "2", "--memory", str(memory // 2)], ["--memory", str(memory)]:
        with serving([*SERVE, "--max-batch", str(AGENTS), *options]) as server:
            replies = [reply for turns in rounds for reply in complete(server, turns)]
        hits.append(sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies))
    print(f"{len(replies)} prompts of {sum(reply['usage']['prompt_tokens'] for reply in replies):,} tokens in all")
    print_ratio("Cached: two replicas, one engine", [each / 1000 for each in hits], "k tokens")


PARTS = {"prefill": prefill, "trace": trace}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    with Engine("needle-4m", device="cpu") as engine:
        sizes = [engine.generate([0] * length, max_tokens=1).usage.cache_bytes for length in (1024, 1025)]
        for part in parser.parse_args().parts:
            PARTS[part](Prompts(engine), sizes[1] - sizes[0])


if __name__ == "__main__":
    main()
