"""A checkpoint's tokenizer and chat template."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from hysparse import gguf
from hysparse.checkpoint import read_settings
from hysparse.error import Error
from hysparse.text.calls import calls_in_content, with_parsed_arguments
from hysparse.text.encoder import Encoder
from hysparse.text.files import read_text
from hysparse.text.gguf_vocabulary import build_tokenizer
from hysparse.text.special import SpecialTokens, is_marker, unmark, well_formed
from hysparse.text.template import Template

Message = Mapping[str, Any]

_compile = functools.lru_cache(maxsize=8)(Template)
_MODELS_OWN = ("content", "reasoning_content", "reasoning")  # of an assistant's message


class Tokenizer:
    """Gives the ids that Transformers gives, except that text never turns into control tokens. Thread-safe."""

    def __init__(self, model: Path, gguf_settings: Mapping[str, Any] | None = None) -> None:
        """Of a folder or a GGUF, whose settings may have been read already."""
        self.model = model
        if gguf.is_gguf(model):
            self._backend, config = build_tokenizer(str(model), gguf_settings or gguf.read_settings(model))
        else:
            config = read_settings(model / "special_tokens_map.json") | read_settings(model / "tokenizer_config.json")
            self._backend = _load(model / "tokenizer.json", config)
        self._named_tokens = _named_tokens(config)
        self._templates = _read_templates(model, config)
        added, sources = self._backend.get_added_tokens_decoder(), "".join(self._templates.values())
        special = {i: token for i, token in added.items() if token.special}
        markers = {i: token for i, token in added.items() if is_marker(token, sources)}
        self._special, self._markers, self._control = map(SpecialTokens, (special, markers, special | markers))
        self.special_ids = frozenset(special)
        self.size: int = max([self._backend.get_vocab_size() - 1, *special]) + 1
        eos = self._named_tokens.get("eos_token")
        self.eos_id: int | None = self._backend.token_to_id(eos) if eos else None
        sample = self._backend.encode("a")
        self._opening = array("i", sample.ids[: len(list(itertools.takewhile(bool, sample.special_tokens_mask)))])
        # The encoder then takes them for text. They are split off before it, wherever they count.
        self._backend.add_special_tokens(
            [tokenizers.AddedToken(token.content, special=True, normalized=False) for token in markers.values()]
        )
        self._encoder = Encoder(self._backend)

    def source(self) -> str:
        """The text of its tokenizer.json."""
        if gguf.is_gguf(self.model):
            return str(build_tokenizer(str(self.model), gguf.read_settings(self.model))[0].to_str())
        return (self.model / "tokenizer.json").read_text(encoding="utf-8")

    def chat_template(self, *, tools: bool = False) -> str | None:
        """The template's source. A few models have another one for conversations with tools."""
        return (tools and self._templates.get("tool_use")) or self._templates.get("default")

    def encode(self, text: str, *, parse_special: bool = False, bos: bool = True) -> "array[int]":
        """Plain text, after the BOS if the model has one. `parse_special` is for a prompt formatted by hand."""
        ids = self._encode_parts((self._control if parse_special else self._markers).split(well_formed(text)))
        return ids if not bos or ids[: len(self._opening)] == self._opening else self._opening + ids

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> "array[int]":
        """Keywords go to the template: `tools`, `add_generation_prompt` (true by default), `enable_thinking`...

        Messages that were seen recently are not tokenised again.
        """
        return self.encode_rendered(self._render(messages, variables))

    def render_chat(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The text of `encode_chat`, for reading: in it, spelled control tokens look like real ones."""
        return unmark(self._render(messages, variables))

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        shown = [token for token in ids if token < self.size and (keep_special or token not in self.special_ids)]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def spellings(self, ids: Iterable[int]) -> list[str]:
        """As the vocabulary has them."""
        return [self._backend.id_to_token(token) or "" for token in ids]

    def end_of_turn(self) -> int | None:
        """The control token with which the chat template ends a reply."""
        reply = "the reply"
        with contextlib.suppress(Error):
            exchange = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": reply}]
            _, found, after = self.render(exchange, {"add_generation_prompt": False}).rpartition(reply)
            first = next(self._control.split(after.lstrip()), None)
            return first if found and isinstance(first, int) else None
        return None

    def far_more_than(self, limit: int, texts: Sequence[str]) -> int | None:
        """An estimate of the texts' tokens, if they surely have more than `limit`. It reads little more than that."""
        total, piece, read, count = sum(map(len, texts)), 1 << 15, 0, 0
        if total <= max(4 * limit, 8 * piece) and len(texts) <= limit:
            return None
        for text in texts:
            for start in range(0, len(text), piece):
                part = well_formed(unmark(text[start : start + piece]))
                read, count = read + len(part), count + len(self._encode_parts(self._control.split(part)))
                if count > 1.1 * limit and read < 0.75 * total:  # the margin covers the cuts between pieces
                    return count * total // read
        return None

    # The three steps of `encode_chat`, for a caller that adds markers of its own between the first two.

    def quote(self, value: Any, *, by_model: bool = False) -> Any:
        """A copy of JSON-like data that spells no control token. What the model wrote keeps markers like `<think>`."""
        return (self._special if by_model else self._control).disarm(value)

    def render(self, quoted: Sequence[Message], variables: Mapping[str, Any]) -> str:
        source = self.chat_template(tools=bool(variables.get("tools")))
        if source is None:
            raise Error(f"{self.model} has no chat template, so it takes plain text only")
        messages = quoted if "tool_calls" in source else [calls_in_content(message) for message in quoted]
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables, "messages": messages}
        return _compile(source).render(given | self._named_tokens)

    def encode_rendered(self, text: str) -> "array[int]":
        return self._encode_parts(part if isinstance(part, int) else unmark(part) for part in self._control.split(text))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self.render([self._quote_message(message) for message in messages], self.quote(variables))

    def _quote_message(self, message: Message) -> Any:
        if not isinstance(message, Mapping) or message.get("role") != "assistant":
            return self.quote(message)
        if isinstance(message.get("tool_calls"), list):
            message = {**message, "tool_calls": [*map(with_parsed_arguments, message["tool_calls"])]}
        return {key: self.quote(value, by_model=key in _MODELS_OWN) for key, value in message.items()}

    def _encode_parts(self, parts: Iterable[str | int]) -> "array[int]":
        ids = array("i")
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self._encoder.encode(part, at_start=not ids)
        return ids


def _load(path: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise Error(f"{path} is not a tokenizer: {error}", "checkpoint") from None
    backend.no_truncation()
    backend.no_padding()
    # Some checkpoints list added tokens only in tokenizer_config.json.
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for i, token in listed if backend.id_to_token(int(i)) is None])
    return backend


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables."""
    extra = config.get("extra_special_tokens")
    named = {**config, **(extra if isinstance(extra, dict) else {})}
    contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in contents.items() if name.endswith("_token") and isinstance(text, str)}


def _read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        return {"default": read_text(path)}
    found = config.get("chat_template") or read_settings(folder / "chat_template.json").get("chat_template") or []
    return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}
