"""SmolLM2-135M served on the CPU to several clients, beside llama.cpp's server. Needs `pip install gguf safetensors`.

python bench/server_llama_cpp.py --llama-bin DIR [--formats F16 Q8_0 Q4_0]
"""

import argparse
import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from cpu_gguf import gguf_files
from cpu_llama_cpp import FORMATS, MODEL
from cpu_measure import print_ratio
from server_clients import HYSPARSE_SERVE, Server, serving

from hysparse import EngineOptions
from hysparse.checkpoint import locate

CLIENTS = 8
PROMPT_WORDS = 80
NEW_TOKENS = 64
CONTEXT = 1024
WORDS = " ".join(topics[name] for name in ("execmodel", "types", "import", "calls")).split()  # Python's own manual


def chat(index: int, new_tokens: int) -> tuple[str, object]:
    """No two prompts share more than the template's own opening."""
    text = " ".join(WORDS[index * PROMPT_WORDS : (index + 1) * PROMPT_WORDS])
    body = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    usage = {"stream_options": {"include_usage": True}}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **body, **usage}


def throughput(server: Server, round_index: int, count: int) -> float:
    """New tokens a second, prefill included."""
    first = CLIENTS + round_index * count
    start = time.perf_counter()
    replies = server.send_all([chat(first + index, NEW_TOKENS) for index in range(count)], CLIENTS)
    seconds = time.perf_counter() - start
    for status, stream in replies:
        if status != 200 or json.loads(stream.split(b"data: ")[-2])["usage"]["completion_tokens"] != NEW_TOKENS:
            sys.exit(f"a reply is incomplete: {stream[-300:]!r}")
    return count * NEW_TOKENS / seconds


def flags(options: dict[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in options.items()]


def compare(ours: list[str], theirs: list[str], rounds: int, count: int) -> list[float]:
    """The best round of each. They take turns, so that both meet the same state of the machine."""
    with serving(ours) as first, serving(theirs) as second:
        for server in first, second:
            server.send_all([chat(index, 2) for index in range(2)], CLIENTS)
        rates = [[throughput(server, index, count) for server in (first, second)] for index in range(rounds)]
    return [max(column) for column in zip(*rates, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-server and llama-quantize")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=CLIENTS, help="in each round")
    arguments = parser.parse_args()
    folder, tools = locate(EngineOptions(model=MODEL)), arguments.llama_bin
    common = {"model": folder, "device": "cpu", "dtype": "bf16", "threads": arguments.threads, "max_context": CONTEXT}
    print(f"{'':<44}{'hysparse':>10}{'llama.cpp':>10}")
    for name, gguf in gguf_files(folder, arguments.formats, tools):
        template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
        theirs = [tools / "llama-server", "-m", gguf, "-t", arguments.threads, "-np", CLIENTS]
        theirs += ["-c", CLIENTS * CONTEXT, "--jinja", "--chat-template", template]
        ours = HYSPARSE_SERVE + flags(common | FORMATS[name])
        rates = compare(ours, list(map(str, theirs)), arguments.rounds, arguments.requests)
        print_ratio(f"{name}, {CLIENTS} clients", rates, "tokens/s")


if __name__ == "__main__":
    main()
