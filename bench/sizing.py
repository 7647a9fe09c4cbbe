"""Estimates the GPUs and bandwidth that agents need with the 80B shape."""

import argparse
import math
from pathlib import Path

from hysparse import EngineOptions, _native
from hysparse.cli.options import parse_size, parse_tokens

FORMATS = EngineOptions(kv_dtype="fp8", quantize="fp8", quantize_experts="int4", group_size=128)
MILLION = 2**20
EIGHTH = MILLION // 8

# Measured on one H100 with those formats: see docs/figures.md.
SECONDS_FOR_MILLION = 6.44
SECONDS_FOR_EIGHTH = 0.80
SECONDS_AFTER_EDIT = 0.26  # of 1M tokens; it stands for the tail
RATE_OF_EIGHT = 537  # tokens a second, from eight contexts of 1M

USABLE_MEMORY = 0.85  # of what the weights leave
WORKER_SECONDS_PER_TOKEN = (SECONDS_FOR_MILLION - SECONDS_AFTER_EDIT) / MILLION


def cost(context: int) -> _native.Cost:
    """What `hysparse cost` prints."""
    return _native.estimate_cost(FORMATS.to_native(Path("hysparse2-80b")), context).model


def tail_seconds(context: int) -> float:
    short = SECONDS_FOR_EIGHTH - EIGHTH * WORKER_SECONDS_PER_TOKEN
    return short + (SECONDS_AFTER_EDIT - short) * max(0, context - EIGHTH) / (MILLION - EIGHTH)


def step_bytes(each: _native.Cost, batch: int) -> float:
    """Tokens are taken to choose their experts independently and evenly."""
    experts = each.expert_bytes * (1 - (1 - each.active_expert_bytes / each.expert_bytes) ** batch)
    return each.decode_weight_bytes - each.active_expert_bytes + experts + batch * each.decode_cache_bytes


def decode_rate(context: int, most: int, speed: float) -> float:
    """Tokens a second from the largest batch in which each sequence still gets `speed`."""
    bandwidth, each = step_bytes(cost(MILLION), 8) * RATE_OF_EIGHT / 8, cost(context)
    batch = max((size for size in range(1, most + 1) if bandwidth / step_bytes(each, size) >= speed), default=1)
    return batch * bandwidth / step_bytes(each, batch)


def print_fleets(load: argparse.Namespace) -> None:
    print("| Context | Agents | Replicas, by memory | Replicas, by time | Prefill workers | GPUs | Pages, Gbit/s |")
    print("|---" * 7 + "|")
    for context in load.contexts:
        each = cost(context)
        held = int(USABLE_MEMORY * (load.memory - each.weight_bytes) / each.cache_bytes)
        turn = tail_seconds(context) + load.written / decode_rate(context, held, load.speed)
        for agents in load.agents:
            turns = agents / load.period
            by_memory, by_time = math.ceil(agents / held), math.ceil(turns * turn / load.busy)
            workers = math.ceil(turns * load.read * WORKER_SECONDS_PER_TOKEN / load.busy)
            # One replica with time to spare prefills by itself.
            if turns * (turn + load.read * WORKER_SECONDS_PER_TOKEN) <= load.busy and by_memory == 1:
                workers = 0
            gigabits = turns * load.read * each.cache_bytes / context * 8e-9 if workers else 0
            counts = (agents, by_memory, by_time, workers, max(by_memory, by_time) + workers)
            print(f"| {context // 1024:,}k |", *(f"{count:,} |" for count in counts), f"{gigabits:,.1f} |")


def print_first_token(gpus: int) -> None:
    print(f"| Link into the replica | First token after 1M, on {gpus} GPUs |\n|---|---|")
    computing = MILLION * WORKER_SECONDS_PER_TOKEN / (gpus - 1)
    for gigabits in 10, 25, 100:
        sending = cost(MILLION).cache_bytes * 8e-9 / gigabits
        print(f"| {gigabits} Gbit/s | {max(computing, sending) + SECONDS_AFTER_EDIT:.1f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--agents", type=int, nargs="+", default=[10, 1000, 100_000], help="at work at once")
    parser.add_argument("--contexts", type=parse_tokens, nargs="+", default=[EIGHTH, MILLION], help="of each agent")
    parser.add_argument("--period", type=float, default=30, help="seconds from one of its turns to the next")
    parser.add_argument("--read", type=parse_tokens, default=8192, help="new tokens in a turn's prompt")
    parser.add_argument("--written", type=int, default=256, help="tokens in a turn's reply")
    parser.add_argument("--speed", type=float, default=50, help="the fewest tokens a second for each reply")
    parser.add_argument("--busy", type=float, default=0.7, help="the share of its time that a GPU may work")
    parser.add_argument("--memory", type=parse_size, default="80GB", help="of a GPU")
    print_fleets(parser.parse_args())
    print()
    print_first_token(8)


if __name__ == "__main__":
    main()
