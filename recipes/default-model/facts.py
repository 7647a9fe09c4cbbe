"""Invented facts, and facts that differ from another by as little as one character."""

import re
import string
from random import Random
from typing import NamedTuple

from corpus import corpus

NOUNS = ("code", "password", "port", "key", "token", "id", "owner", "version")
LOWER, DIGITS = string.ascii_lowercase, string.digits
ALPHANUMERIC = string.ascii_letters + DIGITS
JOINTS = "--------____..../:@+#&'  "
CLOSING_STOP = re.compile(r"""\.+(?=["'<)\]\\*`,| ])""")  # would read as the end of the sentence
SUFFIXES = ("com", "org", "net", "io", "dev", "edu", "de", "co.uk", "local", "json", "txt", "py")
LONGEST_NAME, LONGEST_VALUE = 28, 40


class Fact(NamedTuple):
    noun: str
    name: str
    value: str

    @property
    def subject(self) -> tuple[str, str]:
        return self.noun, self.name.lower()


def invent_fact(rng: Random) -> Fact:
    return Fact(_noun(rng), _name(rng), invent_value(rng))


def near_miss(fact: Fact, rng: Random) -> Fact:
    value = _edited(fact.value, rng)[:LONGEST_VALUE] if rng.random() < 0.15 else invent_value(rng)
    if rng.random() < 0.3:
        return Fact(_noun(rng), fact.name, _trimmed(value))
    name = rng.choice([_edited, _edited, _renumbered, _with_other_part])(fact.name, rng)
    return Fact(fact.noun, _trimmed(name[:LONGEST_NAME]), _trimmed(value))


def invent_value(rng: Random) -> str:
    match rng.randrange(17):
        case 0 | 1 | 2:
            value = _string(rng, DIGITS, 1, 7)
        case 3 | 4:
            value = _string(rng, LOWER + DIGITS, 1, 10)
        case 5:
            value = _string(rng, ALPHANUMERIC, 4, rng.choice([12, 32]))
        case 6 | 7:
            value = _string(rng, ALPHANUMERIC + string.punctuation, 3, 18)
        case 8:
            numbers = ".".join(str(rng.randrange(rng.choice([2, 12, 256]))) for _ in range(rng.randint(2, 4)))
            value = rng.choice(["", "", "v"]) + numbers + rng.choice(["", "", "", "-rc1", ":8080", "-" + word(rng)])
        case 9 | 10:
            letters = rng.choice([ALPHANUMERIC, DIGITS + "abcdef", DIGITS + LOWER.upper(), DIGITS])
            value = rng.choice("---_:").join(_string(rng, letters, 2, 8) for _ in range(rng.randint(2, 5)))
        case 11:
            value = _string(rng, "".join(rng.choices(LOWER + 4 * DIGITS, k=rng.randint(1, 3))), 2, 10)
        case 12:
            value = rng.choice(["", "", "https://", "/", "@", "$", "#"]) + _name(rng) + rng.choice(["", ".com", "!"])
        case 13:
            value = word(rng).title() + _string(rng, DIGITS + "!#$%&*?@-_", 1, 5)
        case 14 if rng.random() < 0.4:
            value = rng.choice("-_.:/!=").join(rng.randint(2, 3) * [_string(rng, ALPHANUMERIC, 1, 7)])
        case 15:
            value = _address(rng)
        case _:
            value = _name(rng)
    return _trimmed(CLOSING_STOP.sub("", value[:LONGEST_VALUE]), " .")


def word(rng: Random) -> str:
    return rng.choice(corpus().words)


def _noun(rng: Random) -> str:
    return rng.choice(NOUNS) if rng.random() < 0.93 else word(rng)


def _name(rng: Random) -> str:
    if rng.random() < 0.06:
        return _string(rng, ALPHANUMERIC, 1, 12)
    parts = [_part(rng) for _ in range(rng.choice([1, 1, 1, 1, 2, 2, 2, 3]))]
    if rng.random() < 0.3:
        parts.append(rng.choice(["", "", "v", "0"]) + _string(rng, DIGITS, 1, rng.choice([1, 2, 4])))
    case = rng.choice([str.lower, str.lower, str.lower, str.title, str.upper, None])
    name = ""
    for part in parts:
        if name and rng.random() < 0.85:
            name += rng.choice(JOINTS)
        name += (case or rng.choice([str.lower, str.title, str.upper]))(part)
    return _trimmed(name[:LONGEST_NAME]) + (rng.choice(["++", "#", "()", "[0]", "é"]) if rng.random() < 0.02 else "")


def _address(rng: Random) -> str:
    """Of a person, a host or a file."""
    user, host = (".".join(_part(rng) for _ in range(rng.choice([1, 1, 1, 2]))) for _ in range(2))
    start = rng.choice([f"{user}@", f"{user}@", f"{user}{rng.randrange(99)}@", f"/{user}/", "https://", ""])
    return f"{start}{host}.{rng.choice(SUFFIXES) if rng.random() < 0.7 else _part(rng)}"


def _part(rng: Random) -> str:
    if rng.random() < 0.03:
        return rng.choice(NOUNS)
    return word(rng) if rng.random() < 0.6 else _string(rng, LOWER, 2, 9)


def _string(rng: Random, letters: str, shortest: int, longest: int) -> str:
    return "".join(rng.choices(letters, k=rng.randint(shortest, longest)))


def _trimmed(text: str, edges: str = " .,?!'") -> str:
    """Such characters at an end would read as the sentence's own."""
    return text.strip(edges) or "0"


def _edited(text: str, rng: Random) -> str:
    place = rng.choice([rng.randrange(len(text)), rng.randrange(len(text)), len(text) - 1])
    before, old, after = text[:place], text[place], text[place + 1 :]
    new = rng.choice(DIGITS if old.isdigit() else LOWER.upper() if old.isupper() else LOWER)
    return before + rng.choice([new + after, new + after, old + new + after, after, after[:1] + old + after[1:]])


def _renumbered(name: str, rng: Random) -> str:
    stem = name.rstrip(DIGITS)
    return stem + (rng.choice(["-", "", "_"]) if stem == name else "") + _string(rng, DIGITS, 1, 2)


def _with_other_part(name: str, rng: Random) -> str:
    joints = [place for place, letter in enumerate(name) if letter in JOINTS]
    if not joints or rng.random() < 0.25:
        return rng.choice(JOINTS).join(rng.sample([name, _part(rng)], 2))
    place = rng.choice(joints)
    head, tail = name[:place], name[place + 1 :]
    return rng.choice([head, tail, head + name[place] + _part(rng), _part(rng) + name[place] + tail])
