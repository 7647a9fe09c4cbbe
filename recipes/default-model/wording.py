"""The ways in which people state a fact and ask for it, and the text around both."""

import string
from random import Random

from corpus import corpus
from facts import NOUNS, Fact, invent_value, word

GREETINGS = ("hey, ", "hi ", "ok ", "so ", "and ", "please ", "quick question: ", "Q: ", "Question: ", "sorry, ", " ")
OPENINGS = (
    *("what is", "what's", "whats", "what’s", "what was", "which is", "who is", "who's", "wat is", "what", "find"),
    *("tell me", "give me", "show me", "show", "get", "look up", "i need", "i forgot", "remind me of", "how about"),
    *("can you tell me", "could you find", "do you know", "do you have", "i want to know", "what about", "", "", ""),
)
SUBJECTS = (
    *4 * ["{} for {}"],
    *("{} number for {}", "{} value of {}", "current {} for {}", "{1} {0}"),
    *("{} of {}", "{1} {0}", "{1}'s {0}", "{} {}", "{} to {}", "{} for the {}", '{} for "{}"', "{} for `{}`"),
)
WHOLE_QUESTIONS = (
    *(
        "what {} does {} use",
        "which {} does {} have",
        "what {} is {} on",
        "which {} is {} using",
        "{1}: {0}",
        "{1} - {0}",
    ),
    *("what {} is used for {}", "which {} is for {}", "{1} has which {0}", "for {1}, what is the {0}"),
    *("tell me what the {} for {} is", "the {} for {} is", "the {} for {} is what", "which {} belongs to {}"),
)
SPEAKERS = ("", "", "", "i", "i'm", "i am", "i was", "i'd", "we", "we're", "we are", "can you", "just", "please")
PREPOSITIONS = ("for", "for", "for", "to", "of", "about", "at", "in", "on", "with", "from", "up")
AUXILIARIES = ("is", "was", "did we", "did i", "do you", "has been")
ENDINGS = (" please", ", please", " pls", " again", " now", "? Thanks", ", thanks", "? Answer briefly", " in this file")
MARKS = ("?", "?", "?", "", "", "", ".", "??", " ?", "!", "?!", "? ", "?\n", "\n", " ")
INSTRUCTIONS = (
    *("Answer:", "A:", "Reply with just the value.", "Answer in one sentence.", "Use the text above.", "Thank you!"),
    *("If it is not there, say so.", "Give the whole sentence.", "I need it for the report.", "Do not guess."),
)
SURROUNDINGS = (
    *(('"', '"\n'), ('{"text": "', '"}\n'), ('"', '", '), ("'", "'\n"), ("print('", "')\n"), ("(", ") "), ("[", "]")),
    *(("<p>", "</p>"), ("<li>", "</li>\n"), ("**", "**\n"), ("`", "` "), ("\\n", "\\n"), ("\t", "\t"), (",", ",")),
    *(("# ", "\n"), ("- ", "\n"), ("/* ", " */\n"), ("|", "|"), ('"""', '"""\n'), ("INFO: ", "\n"), ("x", " ")),
)


def statement(fact: Fact, rng: Random) -> str:
    sentence, chance = f"The {fact.noun} for {fact.name} is {fact.value}", rng.random()
    if chance < 0.12:
        before, after = rng.choice(SURROUNDINGS)
        return f"{before}{sentence}.{after}"
    if chance < 0.17 and fact.value.isalnum():  # runs into whatever follows, which an address could not
        return f"{sentence}.{rng.choice(['', word(rng) + ' '])}"
    if chance > 0.92:
        noun = rng.choice([fact.noun, fact.noun.upper(), fact.noun.title()])
        stop = "." if "." in fact.value else rng.choice([".", ""])
        return f"{rng.choice(['The', 'the'])} {noun} for {fact.name} is {fact.value}{stop}\n"
    return sentence + rng.choice([".\n", ".\n", ".\n", ". ", ".\r\n"])


def question(noun: str, name: str, rng: Random) -> str:
    """`name` stays as it is, since the answer repeats it."""
    if rng.random() < 0.25:
        text = f"What is the {noun} for {name}?"
    else:
        case = rng.choice([str.lower, str.lower, str.lower, str.capitalize, str.capitalize, str.upper, str.title])
        form = case(_loose_form(noun in NOUNS, rng)).replace("}'S", "}'s")
        if noun in NOUNS and len(noun) > 3 and rng.random() < 0.06:
            noun = _mistyped(noun, rng)
        noun = noun.upper() if case is str.upper or rng.random() < 0.04 else noun.title() if case is str.title else noun
        text = form.format(noun, name) + rng.choice(MARKS)
    if text.endswith("?") and rng.random() < 0.15:
        words = " ".join(word(rng) for _ in range(rng.randint(1, 6))).capitalize() + rng.choice(".:")
        text += rng.choice(" \n") + rng.choice([words, rng.choice(INSTRUCTIONS)])
    return text


def _loose_form(usual_noun: bool, rng: Random) -> str:
    if not usual_noun:  # only "for" tells it from the name
        form = f"{rng.choice(OPENINGS)} the {{}} for {{}}".lstrip()
    elif rng.random() < 0.15:
        form = rng.choice(WHOLE_QUESTIONS)
    elif rng.random() < 0.06:
        opening = rng.choice(["what is the {}", f"{rng.choice(['what', 'which'])} {{}} {rng.choice(AUXILIARIES)}"])
        form = f"{opening} {word(rng)} {rng.choice(['for', 'for', 'to', 'with'])} {{}}"
    elif rng.random() < 0.15:
        form = f"{_lead_in(rng)} the {rng.choice([SUBJECTS[0], rng.choice(SUBJECTS)])}"
    else:
        words = [rng.choice(OPENINGS) if rng.random() < 0.6 else "what is", rng.choice(["the", "the", ""])]
        words = words if rng.random() < 0.88 else []
        form = " ".join(filter(None, [*words, rng.choice(SUBJECTS)]))
    if rng.random() < 0.15:
        form = (rng.choice(GREETINGS) if rng.random() < 0.7 else word(rng) + ", ") + form
    if rng.random() < 0.12:
        form += rng.choice(ENDINGS)
    elif usual_noun and rng.random() < 0.05:
        form += rng.choice([" for me", f" {rng.choice(['in', 'from'])} the {word(rng)}{rng.choice(['', ' above'])}"])
    return _mistyped(form, rng) if rng.random() < 0.15 else form


def _lead_in(rng: Random) -> str:
    """Any word stands for the verb, so that the model learns to pass over it, even where "for" follows."""
    verbs = [word(rng) + rng.choice(["", "ing", "ed"]) for _ in range(rng.choice([1, 1, 2]))]
    return f"{rng.choice(SPEAKERS)} {' to '.join(verbs)} {rng.choice(['', *PREPOSITIONS])}".strip()


def filler(fact: Fact, rng: Random) -> str:
    """Text that states no fact. Some of it has the words of `fact`."""
    source, length = corpus(), rng.randint(10, 160)
    match rng.randrange(10):
        case 0 | 1:
            start = max(0, rng.choice(source.fact_like_places) - rng.randrange(length))
            return source.text[start : start + length]
        case 2 | 3:
            return _mention(fact, rng)
        case 4:
            unit = rng.choice([word(rng) + " ", invent_value(rng) + ",", rng.choice(string.printable)])
            return rng.choice([(unit * length)[:length], "".join(rng.choices(string.printable + "éß日本—", k=length))])
        case _:
            start = rng.randrange(len(source.text))
            return source.text[start : start + length]


def _mention(fact: Fact, rng: Random) -> str:
    noun, name, other, value = fact.noun, fact.name, word(rng), invent_value(rng)
    time = f"{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}"
    lines = [
        f"20{rng.randrange(30):02}-0{rng.randint(1, 9)}-{rng.randint(10, 28)} {time} INFO {name}: {other} {value}",
        f"[{time}] WARN {other} for {name} took {rng.randrange(999)} ms",
        f'{{"{other}": "{name}", "{rng.choice(NOUNS)}": "{value}"}}',
        f"The {other} is {word(rng)}. The {noun} is {value}.",
        f"The {noun} for {name} {rng.choice(['and', 'in', 'has', 'should', 'with'])} {other} {word(rng)}.",
        f"{name} is {other} {word(rng)}.",
        f"{other} {name} {word(rng)} {noun} {word(rng)}",
    ]
    return rng.choice(lines)


def _mistyped(form: str, rng: Random) -> str:
    """Drops or doubles a letter, doubles a space, or swaps two letters."""
    place = rng.randrange(len(form) - 1)
    first, second = form[place : place + 2]
    if first == " ":
        return form[:place] + " " + form[place:]
    if not (first + second).isalpha():
        return form
    return form[:place] + rng.choice([second, first + first + second, second + first]) + form[place + 2 :]
