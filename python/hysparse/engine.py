"""A loaded model that takes text, chat messages or token ids."""

import dataclasses
import functools
import logging
import os
from array import array
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hysparse import _native, gguf
from hysparse.checkpoint import locate, read_settings, state_limits
from hysparse.error import Error
from hysparse.options import EngineOptions, Sampling, assign
from hysparse.stream import Output, Stream
from hysparse.text.decoder import Decoder, StopStrings
from hysparse.text.gguf_vocabulary import has_vocabulary
from hysparse.text.harmony import NO_REASONING, AnswerDecoder, speaks_harmony
from hysparse.text.special import well_formed
from hysparse.text.template import thinking_variables
from hysparse.text.tokenizer import Message, Tokenizer

if TYPE_CHECKING:
    from hysparse.server.conversation import Conversation
    from hysparse.server.reader import Readers

Prompt = str | Sequence[Message] | Sequence[int]


class Engine:
    """Runs requests in batches on a thread of its own. Thread-safe.

    `Engine("folder, GGUF or Hub id", device="cpu")` takes the fields of `EngineOptions` as keywords.
    """

    def __init__(self, model: str | os.PathLike[str] | EngineOptions | None = None, **options: Any) -> None:
        if not isinstance(model, EngineOptions):
            model = EngineOptions(model=None if model is None else os.fspath(model))
        self.options = dataclasses.replace(model, **options)
        self.folder = locate(self.options, to_run=True)
        self._tokenizer, generation, family = _read_text_settings(self.folder)
        self.has_tokenizer = self._tokenizer is not None
        self._sampling = Sampling.from_generation_config(generation)
        token_count = self._tokenizer.size if self._tokenizer else 0
        self._engine = _native.Engine(self.options.to_native(self.folder, token_count))
        self.info = self._engine.info()
        state_limits(self.options)
        # SmolLM3's template reasons unless told not to, which on a CPU takes minutes before a plain answer.
        self._think = False if family == "smollm3" else None
        self.eos_tokens = set(self.info.eos_tokens)
        if self._tokenizer:
            self.eos_tokens.update({self._tokenizer.eos_id, self._tokenizer.end_of_turn()} - {None})  # type: ignore[arg-type]
        if self.info.why_not_cuda and any(Path("/dev").glob("nvidia*")):
            logging.getLogger(__name__).warning("This machine's GPU is not used: %s", self.info.why_not_cuda)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Error(f"{self.folder} has no tokenizer.json or vocabulary, so it takes token ids only", "checkpoint")
        return self._tokenizer

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 256,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] = (),
        ignore_eos: bool = False,
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
        masked: bool = False,
        keep_special: bool | Collection[int] = False,
        cache_salt: str = "",
        scored_tokens: int = 0,
        full_compute: bool = False,
        awaits_pages: bool = False,
        think: bool | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        response_schema: Any = None,
        **sampling_options: Any,
    ) -> Stream:
        """Check a request and queue it.

        A string is continued as it is; messages go through the chat template. `max_tokens=None` allows the rest of
        the context. With `masked`, each token waits for `Stream.allow`. `keep_special` leaves special tokens, all or
        those with the given ids, in the text. Requests share caches only if their `cache_salt` is equal.
        `scored_tokens` limits `prompt_logprobs` to the prompt's last tokens. `full_compute` ignores the `policy`, and
        takes nothing spliced. With `awaits_pages`, prefill waits for `Stream.supply`. `think` is as for `encode`.
        `tools` and `tool_choice` are as in a chat completion, and `response_schema` is a JSON schema or a pydantic
        model. Any other keyword is a field of `Sampling`, such as `temperature`.
        """
        overrides = Sampling(**sampling_options)
        stop = [well_formed(each) for each in ([stop] if isinstance(stop, str) else stop)]
        reader = None
        if tools or response_schema is not None:
            from hysparse import structured  # slow to import

            if masked or keep_special or (tools and not _is_chat(prompt)):
                raise Error("tools need chat messages, and neither they nor a schema go with masked or keep_special")
            if _is_chat(prompt):
                ids, conversation = self._encode_conversation(prompt, tools, tool_choice, think)
            else:
                ids, conversation = self.encode(prompt), None
            reader = structured.make_reader(self._readers, ids, conversation, response_schema, stop)
            masked, keep_special, stop = reader.masks.needed, reader.markers, []
        else:
            ids = self.encode(prompt, think=think)
        stop_ids = set(stop_tokens) | (set() if ignore_eos else self.eos_tokens)
        request = _native.Request(ids)
        assign(
            request,
            max_tokens=self.info.max_context if max_tokens in (None, -1) else max_tokens,
            stop_tokens=list(stop_ids),
            ignore_eos=ignore_eos,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
            scored_tokens=scored_tokens,
            full_compute=full_compute,
            masked=masked,
            awaits_pages=awaits_pages,
            cache_salt=well_formed(cache_salt),
        )
        for each in filter(None, (self._sampling, sampling, overrides)):
            each.apply_to(request.sampling)
        decoder = self._decoder(ids, keep_special) if self._tokenizer or stop else None
        if _is_chat(prompt) and not keep_special and speaks_harmony(self.tokenizer):
            decoder = AnswerDecoder(self.tokenizer)
        stream = Stream(self._engine.submit(request), decoder, StopStrings(stop), stop_ids)
        if reader:
            structured.attach(reader, stream)
        return stream

    def generate(self, prompt: Prompt, **settings: Any) -> Output:
        """Run a request to its end. Takes the keywords of `stream`."""
        return self.stream(prompt, **settings).result()

    def stats(self) -> _native.EngineStats:
        return self._engine.stats()

    def close(self) -> None:
        """Cancel what is running, and free the model."""
        self._engine.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def encode(
        self, prompt: Prompt, *, think: bool | None = None, tools: Sequence[Mapping[str, Any]] = ()
    ) -> "array[int]":
        """`think` asks the chat template for reasoning, or for none. By default it decides, but SmolLM3 has none."""
        if tools:
            if not _is_chat(prompt):
                raise Error("tools need chat messages")
            return self._encode_conversation(prompt, tools, "auto", think)[0]
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if _is_chat(prompt):
            variables = thinking_variables(self._think if think is None else think)
            ids = self.tokenizer.encode_chat(cast(Sequence[Message], prompt), **variables)
            skips = think is False and speaks_harmony(self.tokenizer)
            return ids + self.tokenizer.encode_rendered(NO_REASONING) if skips else ids
        try:
            return array("i", cast(Sequence[int], prompt))
        except (TypeError, OverflowError):
            raise Error(f"token ids must be whole numbers below {self.info.vocab_size}") from None

    def _encode_conversation(
        self, messages: Prompt, tools: Sequence[Mapping[str, Any]], tool_choice: object, think: bool | None
    ) -> "tuple[array[int], Conversation]":
        from hysparse import structured

        asked = {"messages": list(messages), "tools": list(tools), "tool_choice": tool_choice}
        think = self._think if think is None else think
        return structured.encode_conversation(self._readers, asked, think, self.info.max_context)

    @functools.cached_property
    def _readers(self) -> "Readers":
        from hysparse.server.reader import Readers

        return Readers(self)

    def _decoder(self, prompt: "array[int]", keep_special: bool | Collection[int]) -> Decoder:
        # Text that goes on from an ordinary token keeps its leading space; a reply that follows a special one does not.
        context = [token for token in prompt[-1:] if token >= 0 and token not in self.tokenizer.special_ids]
        if "\ufffd" in self.tokenizer.decode(context):
            context = []
        return Decoder(
            self.tokenizer, context, self.tokenizer.special_ids if keep_special is True else keep_special or ()
        )


def _read_text_settings(model: Path) -> tuple[Tokenizer | None, dict[str, Any], str | None]:
    """The tokenizer, the recommended sampling and the family."""
    if gguf.is_gguf(model):
        settings = gguf.read_settings(model)
        tokenizer = Tokenizer(model, settings) if has_vocabulary(settings) else None
        return tokenizer, gguf.generation_config(settings), settings["general.architecture"]
    tokenizer = Tokenizer(model) if (model / "tokenizer.json").is_file() else None
    family = read_settings(model / "config.json").get("model_type")
    return tokenizer, read_settings(model / "generation_config.json"), family


def _is_chat(prompt: Prompt) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)
