"""Showing a reply on the terminal."""

from hysparse.cli.terminal import progress_bar
from hysparse.stream import Output, Stream
from hysparse.units import scaled


def follow(stream: Stream, echo: bool) -> Output:
    parts: list[Output] = []
    with stream:
        with progress_bar("Reading") as advance:
            for part in stream:
                parts.append(part)
                advance(part.prefilled_tokens, part.usage.prompt_tokens)
                if part.tokens:
                    break
        if not echo:
            return Output.join([*parts, *stream])
        try:
            print(Output.join(parts).text, end="", flush=True)
            for part in stream:
                parts.append(part)
                print(part.text, end="", flush=True)
        finally:
            print(flush=True)
    return Output.join(parts)


def summary(output: Output) -> str:
    usage = output.usage
    spliced = f", {usage.spliced_tokens:,} of them spliced" if usage.spliced_tokens else ""
    cached = f" ({usage.cached_tokens:,} cached{spliced})" if usage.cached_tokens else ""
    limited = " (the length limit)" if output.finish_reason == "length" else ""
    return (
        f"Read {usage.prompt_tokens:,} tokens{cached} in {usage.prefill_seconds:.2f} s, "
        f"wrote {usage.completion_tokens:,}{limited} in {usage.decode_seconds:.2f} s, "
        f"with a cache of {scaled(usage.cache_bytes, 'B')}"
    )
