"""A checkpoint's tokenizer and chat template."""

import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from hysparse.checkpoint import read_settings
from hysparse.error import Error
from hysparse.text.calls import calls_in_content
from hysparse.text.encoder import Encoder
from hysparse.text.special import SpecialTokens, unmark, well_formed
from hysparse.text.template import Template

Message = Mapping[str, Any]

_compile = functools.lru_cache(maxsize=8)(Template)


class Tokenizer:
    """Gives the ids that Transformers gives, except that text never turns into special tokens. Thread-safe."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer.json"
        config = read_settings(folder / "special_tokens_map.json") | read_settings(folder / "tokenizer_config.json")
        self._backend = _load(self.path, config)
        self._named_tokens = _named_tokens(config)
        self._templates = _read_templates(folder, config)
        special = {i: token for i, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self._special = SpecialTokens(special)
        self.special_ids = frozenset(special)
        self.size: int = max([self._backend.get_vocab_size() - 1, *special]) + 1
        eos = self._named_tokens.get("eos_token")
        self.eos_id: int | None = self._backend.token_to_id(eos) if eos else None
        sample = self._backend.encode("a")
        self._opening = array("i", sample.ids[: len(list(itertools.takewhile(bool, sample.special_tokens_mask)))])
        self._encoder = Encoder(self._backend)

    def chat_template(self, *, tools: bool = False) -> str | None:
        """The template's source. A few models have another one for conversations with tools."""
        return (tools and self._templates.get("tool_use")) or self._templates.get("default")

    def encode(self, text: str, *, parse_special: bool = False, bos: bool = True) -> "array[int]":
        """Plain text, after the BOS if the model has one. `parse_special` is for a prompt formatted by hand."""
        text = well_formed(text)
        ids = self._encode_parts(self._special.split(text) if parse_special else [text])
        return ids if not bos or ids[: len(self._opening)] == self._opening else self._opening + ids

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> "array[int]":
        """Keywords go to the template: `tools`, `add_generation_prompt` (true by default), `enable_thinking`...

        Messages that were seen recently are not tokenised again.
        """
        parts = self._special.split(self._render(messages, variables))
        return self._encode_parts(part if isinstance(part, int) else unmark(part) for part in parts)

    def render_chat(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The text of `encode_chat`, for reading: in it, spelled special tokens look like real ones."""
        return unmark(self._render(messages, variables))

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        known = [token for token in ids if token < self.size]
        return str(self._backend.decode(known, skip_special_tokens=not keep_special))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        source = self.chat_template(tools=bool(variables.get("tools")))
        if source is None:
            raise Error(f"{self.path.parent} has no chat template, so it takes plain text only")
        if "tool_calls" not in source:
            messages = [calls_in_content(message) for message in messages]
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables, "messages": messages}
        return _compile(source).render(self._special.disarm(given) | self._named_tokens)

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
        return {"default": path.read_text(encoding="utf-8-sig", errors="replace")}
    found = config.get("chat_template") or read_settings(folder / "chat_template.json").get("chat_template") or []
    return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}
