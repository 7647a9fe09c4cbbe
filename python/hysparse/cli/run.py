"""`hysparse run`: answer one message, or chat."""

import functools
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hysparse.cli.options import Encoding, Think
from hysparse.cli.outputs import check_not_input
from hysparse.cli.replies import follow, summary
from hysparse.cli.terminal import killed_by_ctrl_c, note
from hysparse.engine import Engine, Prompt
from hysparse.error import Error
from hysparse.options import EngineOptions, Sampling
from hysparse.stream import Output
from hysparse.text.files import read_text
from hysparse.text.special import well_formed

Conversation = list[dict[str, str]]


def run(
    options: EngineOptions,
    sampling: Sampling,
    question: Annotated[str | None, typer.Argument(help="Follows the files' text in the message.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Text to read first; - is standard input. Repeatable.")
    ] = None,
    encoding: Encoding = None,
    tokens: Annotated[Path | None, typer.Option(metavar="IDS.json", help="A JSON array of ids, not text.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    think: Think = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=-1, help="The longest reply, or -1 for no limit; by default 1024, with --think -1."),
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the reply before this text. Repeatable.")
    ] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="End the reply at this id. Repeatable.")
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past end-of-sequence tokens.")] = False,
    logprobs: Annotated[int, typer.Option(min=0, metavar="K", help="Report the K best tokens of each step.")] = 0,
    prompt_logprobs: Annotated[bool, typer.Option("--prompt-logprobs", help="Score the prompt's tokens.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object. Log-probabilities imply it.")] = False,
) -> None:
    """Answer a question about some files. With no question on a terminal, chat."""
    check_not_input(options.trace, [*(file or [Path("-")]), tokens, options.policy])
    if any(text and well_formed(text) != text for text in (question, system)):
        raise Error("the question or --system is not UTF-8: check the terminal's encoding")
    given = _read_input(question, file or [], tokens, encoding)
    as_json = as_json or prompt_logprobs or logprobs > 0
    if given is None and (as_json or raw):
        raise Error("a chat has no JSON or raw form: give a question, --file or --tokens")
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty() and Path("-") not in (file or [])
    asks_later = bool(file) and question is None and at_terminal and not (as_json or raw)
    with killed_by_ctrl_c():
        engine = Engine(options)
    with engine:
        start = functools.partial(
            engine.stream,
            max_tokens=1024 if max_tokens is None and not think else max_tokens,
            think=think,
            sampling=sampling,
            stop=stop or (),
            stop_tokens=stop_token or (),
            ignore_eos=ignore_eos,
            top_logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        history = [] if system is None else [{"role": "system", "content": system}]
        if given is None or asks_later:
            from hysparse.cli.chat import Chat  # slow to import

            encode = functools.partial(engine.encode, think=think)
            Chat(engine, encode, start, history, encoding).talk(given if isinstance(given, str) else "")
            return
        stream = start(_prompt(engine, given, history, raw) if isinstance(given, str) else given)
        output = follow(stream, echo=not as_json and engine.has_tokenizer)
        if as_json:
            print(json.dumps(_report(output, prompt_logprobs)))
        elif not engine.has_tokenizer:
            print([token.id for token in output.tokens])
        note(f"{summary(output)}, on {engine.info.device_name}")


def _read_input(
    question: str | None, files: list[Path], tokens: Path | None, encoding: str | None
) -> str | list[int] | None:
    if tokens is not None:
        if question is not None or files:
            raise Error("--tokens is the whole prompt: give no question or --file with it")
        return _read_ids(tokens)
    if question is None and not files:
        if sys.stdin.isatty():
            return None
        files = [Path("-")]
    texts = [read_text(path, encoding) for path in files]
    message = "\n".join(texts + ([] if question is None else [question]))
    if not message:
        raise Error("there is nothing to read: give a question, --file or --tokens")
    for path, text in zip(files, texts, strict=True):
        if not text or "\0" in text:  # only a warning: a log can hold NULs after a crash
            note(f"{path} {'has NUL bytes, so it may be compressed or binary' if text else 'is empty'}")
    return message


def _read_ids(path: Path) -> list[int]:
    try:
        ids = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from None
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise Error(f"{path} must hold one array of whole numbers")
    return ids


def _prompt(engine: Engine, text: str, history: Conversation, raw: bool) -> Prompt:
    limit = engine.info.max_context
    if estimate := engine.tokenizer.far_more_than(limit, [text]):
        raise Error(f"the prompt is too long: about {estimate} tokens > {limit} maximum", "context_length")
    if history and raw:
        raise Error("--system needs the chat template, which --raw leaves out")
    if raw or (not history and engine.tokenizer.chat_template() is None):
        return text
    return [*history, {"role": "user", "content": text}]


def _report(output: Output, prompt_logprobs: bool) -> dict[str, Any]:
    usage = output.usage
    counts = ("prompt_tokens", "completion_tokens", "cached_tokens", "spliced_tokens")
    return {
        "text": output.text,
        "tokens": [token.id for token in output.tokens],
        "top_logprobs": [[{"id": each.id, "logprob": each.logprob} for each in token.top] for token in output.tokens],
        "prompt_logprobs": [token.logprob for token in output.prompt_logprobs] if prompt_logprobs else None,
        "finish_reason": output.finish_reason,
        "usage": {name: getattr(usage, name) for name in counts},
        "timing": {"prefill_s": usage.prefill_seconds, "decode_s": usage.decode_seconds},
        "cache_bytes": usage.cache_bytes,
    }
