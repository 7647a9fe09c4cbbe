"""Conversations that the teacher writes, through the engine."""

import functools
import itertools
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from hysparse.conversion.material import REPLY, Frame, Row
from hysparse.conversion.prompts import Prompt
from hysparse.engine import Engine
from hysparse.evals.models import GREEDY
from hysparse.options import Sampling
from hysparse.text.template import thinking_variables
from hysparse.text.tokenizer import Tokenizer

AT_ONCE = 256
_COMMON_TOKENS = 40_000  # later ones are mostly fragments


def can_chat(tokenizer: Tokenizer) -> bool:
    return tokenizer.chat_template() is not None


def find_frame(tokenizer: Tokenizer, *, think: bool = False) -> Frame:
    if not can_chat(tokenizer):
        plain = (list(tokenizer.encode(text, bos=False)) for text in ("\n", "\n\n"))
        return Frame(list(tokenizer.encode("")), *plain)
    turns = [{"role": role, "content": "@turn@"} for role in ("user", "assistant", "user")]
    parts = tokenizer.render_chat(turns, **thinking_variables(think)).split("@turn@")
    return Frame(*(list(tokenizer.encode_rendered(parts[index])) for index in (0, -1, -2)))


def common_words(tokenizer: Tokenizer) -> list[str]:
    """A token that starts a word gives two when it is said twice."""
    twice = (tokenizer.decode([token] * 2).split() for token in range(min(tokenizer.size, _COMMON_TOKENS)))
    return sorted({words[0] for words in twice if len(words) == 2 and re.fullmatch(r"[A-Za-z][a-z]{6,}", words[0])})


def _call_opening(teacher: Engine) -> list[int]:
    asked, tool = [{"role": "user", "content": "Go."}], {"type": "function", "function": {"name": "go"}}
    output = teacher.generate(asked, tools=[tool], tool_choice="required", think=False, max_tokens=1, sampling=GREEDY)
    return [token.id for token in output.tokens]


def converse(
    teacher: Engine, prompts: Iterable[Prompt], length: int, reply_tokens: int, seed: int | None
) -> Iterator[Row]:
    """Each goes on until it has `length` tokens or no more turns. Without a seed, the replies are greedy."""
    frames = {think: find_frame(teacher.tokenizer, think=think) for think in (False, True)}
    seeds, call_opening = itertools.count(seed or 0), functools.cache(lambda: _call_opening(teacher))

    def talk(prompt: Prompt) -> Generator[None, None, Row]:
        """Pauses while the teacher writes."""
        row, frame, later = Row(), frames[prompt.think], iter(prompt.later)
        row.add(teacher.encode(prompt.messages, think=prompt.think, tools=prompt.tools))
        while len(row.ids) < length:
            sampling = GREEDY if seed is None else Sampling(temperature=0.7, seed=next(seeds))
            stream = teacher.stream(row.ids, max_tokens=min(reply_tokens, length - len(row.ids)), sampling=sampling)
            yield
            reply, turn = [token.id for token in stream.result().tokens], next(later, None)
            if turn is None:
                row.add(reply, REPLY)
                break
            row.add([token for token in reply if token not in teacher.eos_tokens], REPLY)  # the frame ends it
            row.add([*frame.resuming, *teacher.tokenizer.encode(turn.text, bos=False), *frame.inviting])
            if turn.calls and not prompt.think:  # left to itself, a small teacher soon only talks about its tools
                row.add(call_opening(), REPLY)
        return Row(row.ids[:length], row.kinds[:length])

    waiting = map(talk, prompts)
    talks = deque(itertools.islice(waiting, AT_ONCE))
    while talks:
        try:
            next(talks[0])
            talks.rotate(-1)
        except StopIteration as end:
            talks.popleft()
            talks.extendleft(itertools.islice(waiting, 1))
            yield end.value
