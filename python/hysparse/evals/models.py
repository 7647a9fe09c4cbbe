"""What an evaluation asks of a model, and the engine as such a model."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from hysparse.engine import Engine
from hysparse.evals.questions import Question
from hysparse.options import Sampling
from hysparse.text.tokenizer import Tokenizer

# A run may resume with other values of these, since they change no output beyond rounding.
_HARMLESS_OPTIONS = {
    "model",
    "memory",
    "threads",
    "chunk_size",
    "max_batch",
    "max_queue",
    "cache_dir",
    "cache_dir_size",
}
_SPLICING_OPTIONS = {"reuse", "splice_seam", "splice_tail", "repair"}
GREEDY = Sampling(temperature=0, repetition_penalty=1)


class Model(ABC):
    """Thread-safe. With `raw`, questions are continued as plain text."""

    name: str
    identity: object  # differs if the outputs may
    raw: bool
    max_context: int | None = None

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def reply(self, question: Question, max_tokens: int) -> tuple[str, int]:
        """The greedy reply without its reasoning, and the number of tokens in the prompt."""

    @abstractmethod
    def logprobs(self, ids: Sequence[int]) -> list[float]:
        """From the second token on."""

    def loss(self, ids: Sequence[int], ranges: Sequence[range]) -> float:
        """The summed loss of the tokens at these positions."""
        logprobs = self.logprobs(ids)
        return -sum(logprobs[position - 1] for scored in ranges for position in scored)

    def count(self, task: str, question: Question) -> int:
        return len(self.encode(question))

    def encode(self, question: Question) -> Sequence[int]:
        if self.raw or self.tokenizer.chat_template() is None:
            return self.tokenizer.encode(plain_text(question), parse_special=question.formatted)
        return self._encode_chat(question)

    def _encode_chat(self, question: Question) -> Sequence[int]:
        return self.tokenizer.encode_chat(question.messages)


def plain_text(question: Question) -> str:
    if len(question.messages) == 1:
        return str(question.messages[0]["content"])
    return "".join(f"{each['role'].title()}: {each['content']}\n\n" for each in question.messages) + "Assistant:\n"


def without_reasoning(reply: str) -> str:
    _, ended, rest = reply.partition("</think>")
    return rest.lstrip() if ended else reply


class LocalModel(Model):
    def __init__(self, engine: Engine, raw: bool = False, think: bool | None = None) -> None:
        self.engine, self.raw, self._think = engine, raw, think
        self.name = engine.options.model_name
        self.max_context = engine.info.max_context
        options = {
            name: value for name, value in dataclasses.asdict(engine.options).items() if name not in _HARMLESS_OPTIONS
        }
        # Weights can be retrained, and a policy recalibrated, under the same name.
        named = [Path(value) for value in options.values() if isinstance(value, str | Path)]
        folders = filter(None, (engine.folder, engine.options.lora, engine.options.student_folder))
        files = [engine.folder, *(file for folder in folders for file in sorted(Path(folder).glob("*"))), *named]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if _is_setting(path)]
        self.identity = (engine.folder.resolve(), options, stamps, raw, think)
        unspliced = {name: value for name, value in options.items() if name not in _SPLICING_OPTIONS}
        self.cold_identity = (engine.folder.resolve(), unspliced, stamps)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer

    def _encode_chat(self, question: Question) -> Sequence[int]:
        return self.engine.encode(question.messages, think=self._think)

    def reply(self, question: Question, max_tokens: int) -> tuple[str, int]:
        output = self.engine.generate(self.encode(question), max_tokens=max_tokens, sampling=GREEDY)
        return without_reasoning(output.text), output.usage.prompt_tokens

    def logprobs(self, ids: Sequence[int]) -> list[float]:
        scored = self.engine.generate(ids, max_tokens=0, prompt_logprobs=True).prompt_logprobs
        return [token.logprob for token in scored]

    def loss(self, ids: Sequence[int], ranges: Sequence[range]) -> float:
        """Each range is scored as the reply to what comes before it, which a policy treats as a prompt."""
        outputs = (
            self.engine.generate(ids[: scored.stop], max_tokens=0, prompt_logprobs=True, scored_tokens=len(scored))
            for scored in ranges
        )
        return -sum(token.logprob for output in outputs for token in output.prompt_logprobs)


def _is_setting(path: Path) -> bool:
    return path.suffix in (".safetensors", ".gguf", ".json", ".jinja", ".yaml", ".yml") and path.is_file()
