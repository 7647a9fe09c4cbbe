"""Conversations like those of OpenAI's MRCR: the same request comes several times, and one reply must be repeated."""

import functools
import string

from hysparse.evals.filler import Draft, sentence
from hysparse.evals.questions import Question, similarity_after_prefix
from hysparse.text.tokenizer import Message

_FORMS = ["poem", "story", "letter", "riddle", "song", "speech"]
_TOPICS = ["rivers", "bread", "trains", "moths", "chess", "glass", "maps", "snow", "bells", "salt"]
_TURN_SIZE = 200  # characters of a request and its reply, roughly


def conversation(draft: Draft, needles: int) -> Question:
    rng = draft.rng
    subjects = [f"{form} about {topic}" for form in _FORMS for topic in _TOPICS]
    wanted = subjects.pop(rng.randrange(len(subjects)))
    turns = rng.choices(subjects, k=draft.size // _TURN_SIZE)
    for _ in range(needles - 1):
        turns.insert(rng.randint(0, len(turns)), wanted)
    target = round(draft.depth * len(turns))
    turns.insert(target, wanted)

    passages = [" ".join(sentence(rng) for _ in range(3)) for _ in turns]
    messages: list[Message] = []
    for subject, passage in zip(turns, passages, strict=True):
        messages += [{"role": "user", "content": f"Write a {subject}."}, {"role": "assistant", "content": passage}]
    number = turns[: target + 1].count(wanted)
    ordinal = f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(number, 'th') }"
    prefix = "".join(rng.choices(string.ascii_letters + string.digits, k=10))
    request = f"Write {prefix} and, straight after it, repeat your {ordinal} {wanted} exactly. Write nothing else."
    messages.append({"role": "user", "content": request})
    return Question(messages, [prefix, passages[target]], similarity_after_prefix, 256, draft.depth)


GENERATORS = {f"{count}-needle": functools.partial(conversation, needles=count) for count in (2, 4, 8)}
