"""RULER-v2's scores, as NVIDIA's NeMo Skills defines them."""

import re
from collections.abc import Sequence


def mean_match(reply: str, answers: Sequence[str]) -> float:
    return sum(_match(reply, answer) for answer in answers) / len(answers)


def last_paragraph_match(reply: str, answers: Sequence[str]) -> float:
    return mean_match(reply.split("\n\n")[-1], answers)


def best_match(reply: str, answers: Sequence[str]) -> float:
    """Documents that the reply quotes do not count."""
    own_words = re.sub(r"Document \d+:.*?\n\n", "", reply, flags=re.DOTALL)
    return max(_match(own_words, answer) for answer in answers)


def chosen_letter(reply: str, answers: Sequence[str]) -> float:
    """The last capital that stands alone in the last box, or else the letter after the last "Answer:"."""
    box = re.match(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", reply[max(reply.rfind("\\boxed"), 0) :])
    boxed = re.findall(r"^.$|\b[A-Z]\b", box[1]) if box else []
    stated = re.findall(r"(?i)answer[*_]{0,2}\s*:[\s*_]{0,2}\s*([a-z])(?![a-z0-9])", reply)
    return float((boxed or stated)[-1:] == list(answers))


GRADES = {
    **dict.fromkeys(["mk_niah_basic", "mk_niah_easy", "mv_niah_basic", "mv_niah_easy", "mv_niah_hard"], mean_match),
    **dict.fromkeys(["mk_niah_medium", "mk_niah_hard"], chosen_letter),
    "mv_niah_medium": last_paragraph_match,
    **dict.fromkeys(["qa_basic", "qa_easy", "qa_medium", "qa_hard"], best_match),
}


def _match(reply: str, answer: str) -> float:
    """1 if the reply holds the answer, and otherwise 1 less the word error rate, but at least 0."""
    reply, answer = reply.lower(), answer.lower()
    if answer in reply:
        return 1
    given, wanted = reply.split(), answer.split()
    return max(0, 1 - _edits(given, wanted) / len(wanted)) if len(given) < 2 * len(wanted) else 0


def _edits(given: list[str], wanted: list[str]) -> int:
    """Levenshtein's distance."""
    above = list(range(len(wanted) + 1))
    for count, word in enumerate(given, 1):
        row = [count]
        for place, other in enumerate(wanted):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
        above = row
    return above[-1]
