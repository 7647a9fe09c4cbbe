"""Conversations that the teacher writes, through the engine."""

import functools
import itertools
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from hysparse.conversion.material import CALL, REPLY, Frame, Row
from hysparse.conversion.prompts import Prompt
from hysparse.conversion.tools import Tool
from hysparse.engine import Engine
from hysparse.evals.models import GREEDY
from hysparse.options import Sampling
from hysparse.text.template import thinking_variables
from hysparse.text.tokenizer import Tokenizer

AT_ONCE = 192
_SAMPLE_TOOL = Tool("visit_town", "Visit a town.", "town_to_visit", "Visit Paris.")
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


def _call_opening(teacher: Engine) -> tuple[str, str]:
    """What the teacher writes before a call's name, and between that and its first parameter."""
    asked, tools = [{"role": "user", "content": _SAMPLE_TOOL.request}], [_SAMPLE_TOOL.definition()]
    output = teacher.generate(asked, tools=tools, tool_choice="required", think=False, max_tokens=96, sampling=GREEDY)
    text = teacher.tokenizer.decode([token.id for token in output.tokens], keep_special=True)
    before, _, between = text.partition(_SAMPLE_TOOL.parameters)[0].partition(_SAMPLE_TOOL.name)
    return before, between


def converse(
    teacher: Engine, prompts: Iterable[Prompt], length: int, reply_tokens: int, seed: int | None
) -> Iterator[Row]:
    """Each goes on until it has `length` tokens or no more turns, and they come as they end. No seed means greedy."""
    frames = {think: find_frame(teacher.tokenizer, think=think) for think in (False, True)}
    call_opening = functools.cache(lambda: _call_opening(teacher))

    def write(ids: list[int], sampling: Sampling) -> Generator[None, None, list[int]]:
        """Pauses after every output, so that a short reply never waits for a long one."""
        reply = list[int]()
        if len(ids) < length:
            for output in teacher.stream(ids, max_tokens=min(reply_tokens, length - len(ids)), sampling=sampling):
                reply += (token.id for token in output.tokens)
                yield
        return reply

    def talk(prompt: Prompt, index: int) -> Generator[None, None, Row]:
        row, frame, later, call = Row(), frames[prompt.think], iter(prompt.later), prompt.call
        row.add(teacher.encode(prompt.messages, think=prompt.think, tools=prompt.tools))
        while len(row.ids) < length:
            place = index * length + len(row.ids)
            sampling = GREEDY if seed is None else Sampling(temperature=0.7, seed=seed + place)
            if call and not prompt.think:  # a small teacher soon makes names up, or only talks about its tools
                before, between = call_opening()
                row.add(teacher.tokenizer.encode_rendered(before + call.name + between + call.parameter), CALL)
            reply = yield from write(row.ids, sampling)
            if turn := next(later, None):
                reply = [token for token in reply if token not in teacher.eos_tokens]  # the frame ends it
            row.add(reply, REPLY)
            if not turn:
                break
            row.add([*frame.resuming, *teacher.tokenizer.encode(turn.text, bos=False), *frame.inviting])
            call = turn.call
        return Row(row.ids[:length], row.kinds[:length])

    waiting = map(talk, prompts, itertools.count())
    talks = deque(itertools.islice(waiting, AT_ONCE))
    while talks:
        try:
            next(talks[0])
            talks.rotate(-1)
        except StopIteration as end:
            talks.popleft()
            talks.extendleft(itertools.islice(waiting, 1))
            yield end.value
