"""Conversations that the teacher writes, through the engine."""

from collections.abc import Iterable, Iterator
from typing import Any

from hysparse.conversion.material import Conversation, Frame
from hysparse.conversion.prompts import Prompt
from hysparse.engine import Engine
from hysparse.evals.models import GREEDY
from hysparse.options import Sampling
from hysparse.text.template import thinking_variables
from hysparse.text.tokenizer import Tokenizer

_AT_ONCE = 256


def can_chat(tokenizer: Tokenizer) -> bool:
    return tokenizer.chat_template() is not None


def find_frame(tokenizer: Tokenizer) -> Frame:
    if not can_chat(tokenizer):
        plain = (list(tokenizer.encode(text, bos=False)) for text in ("\n", "\n\n"))
        return Frame(list(tokenizer.encode("")), *plain)
    turns = [{"role": role, "content": "@turn@"} for role in ("user", "assistant", "user")]
    parts = tokenizer.render_chat(turns, **thinking_variables(False)).split("@turn@")
    return Frame(*(list(tokenizer.encode_rendered(parts[index])) for index in (0, -1, -2)))


def converse(teacher: Engine, prompts: Iterable[Prompt], max_tokens: int, seed: int | None) -> Iterator[Conversation]:
    """Without a seed, the replies are greedy. A prompt that leaves the teacher no room is left out."""
    encoded = (list(teacher.encode(each.messages, think=False, tools=each.tools)) for each in prompts)
    fitting = [ids for ids in encoded if len(ids) < teacher.info.max_context]
    for first in range(0, len(fitting), _AT_ONCE):
        running: list[tuple[list[int], Any]] = []
        for index, ids in enumerate(fitting[first : first + _AT_ONCE], first):
            sampling = GREEDY if seed is None else Sampling(temperature=0.7, seed=seed + index)
            running.append((ids, teacher.stream(ids, max_tokens=max_tokens, sampling=sampling)))
        for ids, stream in running:
            yield Conversation(ids, [token.id for token in stream.result().tokens])
