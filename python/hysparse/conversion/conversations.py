"""Conversations that the teacher writes, through the engine."""

import itertools
import re
from collections.abc import Iterable, Iterator

from hysparse.conversion.material import Conversation, Frame
from hysparse.conversion.prompts import Prompt, Prompts
from hysparse.engine import Engine
from hysparse.evals.models import GREEDY
from hysparse.options import Sampling
from hysparse.text.template import thinking_variables
from hysparse.text.tokenizer import Tokenizer

AT_ONCE = 256
_COMMON_TOKENS = 40_000  # later ones are mostly fragments


def can_chat(tokenizer: Tokenizer) -> bool:
    return tokenizer.chat_template() is not None


def find_frame(tokenizer: Tokenizer) -> Frame:
    if not can_chat(tokenizer):
        plain = (list(tokenizer.encode(text, bos=False)) for text in ("\n", "\n\n"))
        return Frame(list(tokenizer.encode("")), *plain)
    turns = [{"role": role, "content": "@turn@"} for role in ("user", "assistant", "user")]
    parts = tokenizer.render_chat(turns, **thinking_variables(False)).split("@turn@")
    return Frame(*(list(tokenizer.encode_rendered(parts[index])) for index in (0, -1, -2)))


def common_words(tokenizer: Tokenizer) -> list[str]:
    spelled = (tokenizer.decode([token]).strip() for token in range(min(tokenizer.size, _COMMON_TOKENS)))
    return sorted({word for word in spelled if re.fullmatch(r"[A-Za-z][a-z]{6,}", word)})


def converse(
    teacher: Engine, prompts: Iterable[Prompt], max_tokens: int, seed: int | None
) -> Iterator[tuple[Prompt, Conversation]]:
    """Without a seed, the replies are greedy. A prompt that leaves the teacher no room is left out."""
    numbered = enumerate(prompts)
    while batch := list(itertools.islice(numbered, AT_ONCE)):
        running = []
        for index, prompt in batch:
            ids = list(teacher.encode(prompt.messages, think=prompt.think, tools=prompt.tools))
            sampling = GREEDY if seed is None else Sampling(temperature=0.7, seed=seed + index)
            if len(ids) < teacher.info.max_context:
                running.append((prompt, ids, teacher.stream(ids, max_tokens=max_tokens, sampling=sampling)))
        for prompt, ids, stream in running:
            yield prompt, Conversation(ids, [token.id for token in stream.result().tokens])


def write_conversations(
    teacher: Engine, prompts: Prompts, count: int, max_tokens: int, seed: int
) -> Iterator[Conversation]:
    """Later ones build on earlier ones."""
    for prompt, conversation in converse(teacher, (prompts.any() for _ in range(count)), max_tokens, seed):
        prompts.remember(prompt, teacher.tokenizer.decode(conversation.reply))
        yield conversation
