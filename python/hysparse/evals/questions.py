"""A question with a known answer, and the benchmarks' ways to score a reply from 0 to 1."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hysparse.text.tokenizer import Message


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    answers: Sequence[str]
    grade: Callable[[str, Sequence[str]], float]
    max_tokens: int
    depth: float | None = None  # where the answer lies: 0 is the prompt's start, and 1 its end
    formatted: bool = False  # the text may hold a chat template's special tokens


def asked(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def share_found(reply: str, answers: Sequence[str]) -> float:
    """RULER's score for all tasks but question answering."""
    return sum(answer.lower() in reply.lower() for answer in answers) / len(answers)


def any_found(reply: str, answers: Sequence[str]) -> float:
    """RULER's score for question answering."""
    return float(share_found(reply, answers) > 0)


def similarity_after_prefix(reply: str, answers: Sequence[str]) -> float:
    """MRCR's score. The answers are the prefix that was asked for, and the passage."""
    prefix, passage = answers
    if not reply.startswith(prefix):
        return 0
    return difflib.SequenceMatcher(None, reply.removeprefix(prefix), passage).ratio()


def final_list_f1(reply: str, answers: Sequence[str]) -> float:
    """GraphWalks' score. Only the very last line counts, even if it is empty."""
    line = reply.rpartition("\n")[2]
    listed = re.search(r"\[.*\]", line)
    if "Final Answer:" not in line or not listed:
        return 0
    given, right = {node.strip() for node in listed[0].strip("[]").split(",")} - {""}, set(answers)
    return 2 * len(given & right) / (len(given) + len(right)) if given or right else 1
