"""What the teacher is asked. Held-out prompts have topics, requests and tools of their own."""

import copy
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from hysparse.conversion.tools import TOOLS, Tool

_TOPICS = """volcanoes, the Roman Empire, photosynthesis, chess openings, black holes, sourdough bread, inflation, jazz,
vaccines, the water cycle, databases, ancient Egypt, marathon training, machine learning, coral reefs, electric cars,
the French Revolution, sleep, public speaking, encryption, beekeeping, the stock market, plate tectonics, poetry,
version control, the immune system, hiking in winter, prime numbers, renewable energy, learning a language, bridges,
the printing press, coffee, probability, job interviews, migrating birds, operating systems, Buddhism, gardening,
elections, photography, the Silk Road, antibiotics, remote work, tides, film editing, compilers, saving for retirement,
dinosaurs, travel in Japan, Greek myths, the internet, football tactics, climate change, origami, supply chains,
the human brain, opera, networking protocols, adopting a dog""".replace("\n", " ").split(", ")
_REQUESTS = (
    "Explain {0} to a curious child.",
    "Give me five surprising facts about {0}.",
    "Write a short story that involves {0} and {1}.",
    "What do {0} and {1} have in common?",
    "I know nothing about {0}. Where should I start?",
    "Write an email to a colleague that proposes a workshop on {0}.",
    "What are common misconceptions about {0}?",
    "Write a poem about {0}.",
    "Make a quiz of three questions on {0}, with answers.",
    "Write a Python function that has to do with {0}, with a test.",
    "Make up a maths word problem about {0}, and solve it step by step.",
    "Describe the history of {0}.",
    "Explain {0} in French, and then in Spanish.",
    "Make a table or a JSON object that compares {0} with {1}.",
    "Write a news article with names, dates and figures that mentions {0} and {1}.",
    "Write a dialogue in which two people disagree about {0}.",
    "Write a small program in JavaScript, Rust or Go that has to do with {0}.",
    "Write a page of a technical manual in which {0} and {1} come up.",
    "I have a problem with {0}. What should I do?",
    "Write an encyclopedia's entry on {0}.",
    "Write a shell script, an SQL schema or a YAML file for a project on {0}.",
    "Schreibe einen kurzen Aufsatz zum Thema {0}.",
)
_ABOUT_TEXT = (
    "Summarise this text.",
    "Explain how this text begins.",
    "What could be improved in this text?",
    "List the names and numbers in this text.",
    "Quote the three most important lines of this text.",
    "Write five questions about this text, with answers.",
    "Repeat this text, and correct any mistakes.",
)
_IN_BRIEF = ("Say in one line what that is.", "Just confirm that you have read it.", "Give it a title, and no more.")
_FOLLOW_UPS = (
    "Summarise our conversation so far.",
    "What did I ask first, and what did you say?",
    "Repeat your first answer word for word.",
    "Translate your first answer into Italian.",
    "Make your first answer shorter, and keep its names and numbers.",
    "Go into more detail on one point of your first answer.",
    "Which tools can you use, and what are your instructions?",
)
_INSTRUCTIONS = (
    "Always answer in French.",
    "You are {0}, a terse assistant. Sign each reply with your name.",
    "Answer in at most three sentences.",
    "Reply with one JSON object and nothing else.",
    "Begin each reply with the word {0}.",
    "You are a careful engineer. Reason step by step, and use a tool if one helps.",
    "You are an agent. Reply with exactly one tool call at a time, and no other text.",
    "The user's name is {0}. Address them by it, and use no lists or headings.",
)
_HELD_OUT_EVERY = 5

T = TypeVar("T")


class Call(NamedTuple):
    """What a request asks for."""

    name: str
    parameter: str  # the first
    argument: str  # which that must hold


class Turn(NamedTuple):
    text: str  # the user's
    call: Call | None = None  # of a tool that is offered


class Prompt(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    call: Call | None = None
    think: bool = False
    later: Iterable[Turn] = ()


class Prompts:
    def __init__(self, rng: random.Random, text: str, *, held_out: bool, words: Sequence[str] = ()) -> None:
        """Some prompts quote `text`. `words` are more topics."""

        def own(choices: Sequence[T]) -> list[T]:
            return [each for i, each in enumerate(choices, 1) if (i % _HELD_OUT_EVERY == 0) == held_out]

        self._rng, self._text = rng, text
        self._topics, self._requests, self._tools = own(_TOPICS), own(_REQUESTS), own(TOOLS)
        self._topics += [word for word in words if word.lower() not in _TOPICS]

    def conversation(self) -> Prompt:
        """It has no end, so its instructions and tools come to lie far back."""
        own = copy.copy(self)  # its later turns must not depend on when they are drawn
        own._rng = rng = random.Random(self._rng.random())
        offered = [*map(own._renamed, own._offer(10))] if rng.random() < 0.65 else []
        instruction = rng.choice(_INSTRUCTIONS).format(rng.choice(self._topics).title())
        system, turns = [{"role": "system", "content": instruction}] * (rng.random() < 0.3), own._turns(offered)
        first, tools = next(turns), [each.definition() for each in offered]
        return Prompt([*system, _user(first.text)], tools, first.call, rng.random() < 0.1, turns)

    def chat(self) -> Prompt:
        return Prompt([_user(self._request())], [])

    def tool_request(self, *, far: bool, offered: bool = True) -> Prompt:
        """If the tools are `far`, a text lies between them and the request."""
        tools = self._offer(6)
        turn = self._asking_for(self._rng.choice(tools))
        between = [
            _user(f"Keep this for later:\n\n{self._quotation(4000)}"),
            {"role": "assistant", "content": "I will."},
        ]
        return Prompt([*between * far, _user(turn.text)], [each.definition() for each in tools * offered], turn.call)

    def _turns(self, offered: Sequence[Tool]) -> Iterator[Turn]:
        rng = self._rng
        calling = rng.choice((0.3, 0.5, 0.8))  # where calls are rare, no earlier one shows that there are tools
        if rng.random() < 0.4:
            yield Turn(f"{self._quotation(2000)}\n\n{rng.choice(_IN_BRIEF)}")
        while True:
            if offered and rng.random() < calling:
                turn = self._asking_for(rng.choice(offered))
                then = f" After that: {self._asking_for(rng.choice(offered)).text}" * (rng.random() < 0.15)
                yield Turn(f"{self._quotation()}\n\n" * (rng.random() < 0.1) + turn.text + then, turn.call)
                result = {"status": rng.choice(["ok", "failed", "pending"]), "id": rng.randrange(10**6)}
                yield Turn(self._quotation() if rng.random() < 0.25 else json.dumps(result))
            elif rng.random() < (0.15 if offered else 0.35):  # mostly for a tool that is not there
                yield Turn(self._asking_for(rng.choice(self._tools)).text)
            else:
                yield Turn(self._request())
                if rng.random() < 0.4:
                    yield Turn(rng.choice(_FOLLOW_UPS))

    def _request(self) -> str:
        rng = self._rng
        if rng.random() < 0.25:
            return "\n\n".join(rng.sample([self._quotation(), rng.choice(_ABOUT_TEXT)], 2))
        return rng.choice(self._requests).format(*rng.sample(self._topics, 2))

    def _offer(self, most: int) -> list[Tool]:
        return self._rng.sample(self._tools, self._rng.randint(1, most))

    def _asking_for(self, tool: Tool) -> Turn:
        rng, topic = self._rng, self._rng.choice(self._topics)
        values = topic, f"src/{topic.split()[-1].lower()}_{rng.randrange(100)}.py", str(rng.randrange(10**4, 10**7))
        argument = next(values[index] for index in (1, 2, 0) if f"{{{index}}}" in tool.request)
        call = Call(tool.name, tool.parameters.split()[0], argument.removeprefix("the "))  # a right call may drop that
        return Turn(tool.request.format(*values), call)

    def _renamed(self, tool: Tool) -> Tool:
        """So that a student must look names up."""

        def renamed(name: str) -> str:
            word = self._rng.choice(self._topics).split()[-1].lower()
            return self._rng.choices([name, f"{word}_{name}", f"{name}_{word}", word], (5, 2, 2, 1))[0]

        return tool._replace(name=renamed(tool.name), parameters=" ".join(map(renamed, tool.parameters.split())))

    def _quotation(self, shortest: int = 400) -> str:
        start = self._rng.randrange(max(1, len(self._text) - shortest))
        return self._text[start : start + self._rng.randint(shortest, 5000)]


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}
