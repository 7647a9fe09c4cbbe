"""A model behind an OpenAI-compatible URL."""

import dataclasses
import http.client
import json
import math
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hysparse.error import Error
from hysparse.evals.models import Model, plain_text, without_reasoning
from hysparse.evals.questions import Question
from hysparse.text.tokenizer import Tokenizer

T = TypeVar("T")
_TIMEOUT = 3600  # seconds; a long prompt can take many minutes
_RETRY_DELAYS = (1, 4, 16)
_BUSY = (429, 502, 503, 504)
_PROBE_CHARACTERS = 4096


class RemoteModel(Model):
    def __init__(
        self, url: str, name: str | None, api_key: str | None, tokenizer: Tokenizer | None, raw: bool = False
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise Error(f"{url} is not an http or https URL")
        url = url.rstrip("/")
        self._url = url if url.count("/") > 2 else f"{url}/v1"
        self._api_key, self._tokenizer, self.raw = api_key, tokenizer, raw
        self._tokens_per_character: dict[str, float] = {}
        self.name = name or self._call("models", None, lambda reply: str(reply["data"][0]["id"]))
        self.identity = (self._url, self.name, raw)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Error("a perplexity at a URL needs the model's --tokenizer")
        return self._tokenizer

    def count(self, task: str, question: Question) -> int:
        if self._tokenizer:
            return super().count(task, question)
        if task not in self._tokens_per_character:
            probe = _beginning(question)
            self._tokens_per_character[task] = self.reply(probe, 1)[1] / len(plain_text(probe))
        return math.ceil(self._tokens_per_character[task] * len(plain_text(question)))

    def reply(self, question: Question, max_tokens: int) -> tuple[str, int]:
        def read(reply: Any) -> tuple[str, int]:
            choice = reply["choices"][0]
            text = choice["text"] if self.raw else choice["message"].get("content") or ""
            return without_reasoning(text), int(reply["usage"]["prompt_tokens"])

        if self.raw:
            return self._call("completions", {"prompt": plain_text(question), "max_tokens": max_tokens}, read)
        return self._call("chat/completions", {"messages": question.messages, "max_tokens": max_tokens}, read)

    def logprobs(self, ids: Sequence[int]) -> list[float]:
        def read(reply: Any) -> list[float]:
            logprobs = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
            if len(logprobs) < len(ids):
                raise Error(f"{self._url} does not echo a prompt's log-probabilities, so it gives no perplexity")
            return [float(logprob) for logprob in logprobs[1 : len(ids)]]

        # Some servers refuse to write no token at all.
        return self._call("completions", {"prompt": list(ids), "max_tokens": 1, "echo": True, "logprobs": 1}, read)

    def _call(self, route: str, fields: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        url = f"{self._url}/{route}"
        body = None if fields is None else json.dumps({"model": self.name, "temperature": 0, **fields}).encode()
        try:
            reply = self._send(url, body)
        except urllib.error.HTTPError as error:
            raise Error(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Error(f"{url} did not answer: {getattr(error, 'reason', error)}") from None
        try:
            return read(json.loads(reply))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Error(f"{url} did not answer in OpenAI's form: {reply[:200]!r}") from None

    def _send(self, url: str, body: bytes | None) -> bytes:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
        delays = list(_RETRY_DELAYS)
        while True:
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                if error.code not in _BUSY or not delays:
                    raise
                error.close()
                time.sleep(delays.pop(0))


def _beginning(question: Question) -> Question:
    """Enough of a question to learn how densely the server's tokenizer packs such text. It ends with the user."""
    messages, room = [], _PROBE_CHARACTERS
    for message in question.messages:
        messages.append({**message, "content": message["content"][:_PROBE_CHARACTERS]})
        room -= len(message["content"])
        if room <= 0 and message["role"] == "user":
            break
    return dataclasses.replace(question, messages=messages)
