"""What the teacher is asked. Held-out prompts have topics, requests and tools of their own."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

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
# A name, what it does, its parameters, and a request that gives the first of them.
_TOOLS = (
    ("web_search", "Search the web.", "query", "Search the web for {0}."),
    ("read_file", "Read a file.", "path", "Show me what is in {1}."),
    ("create_ticket", "Open a ticket.", "title", "Open a ticket with the title '{0}'."),
    ("delete_file", "Delete a file.", "path", "Please remove {1}."),
    ("find_books", "Find books in the library.", "subject", "Does the library have books on {0}?"),
    ("get_order", "Look an order up.", "order_id", "Where is my order {2}?"),
    ("run_tests", "Run the tests in a file.", "file", "Run the tests in {1}."),
    ("add_note", "Save a note.", "text", "Make a note that says '{0}'."),
    ("translate", "Translate text into German.", "text", "Use the translator on '{0}'."),
    ("count_lines", "Count the lines of a file.", "filename", "How many lines does {1} have?"),
    ("refund", "Refund an invoice.", "invoice", "Refund invoice {2}."),
    ("get_news", "Fetch today's news.", "topic", "What is the news about {0} today?"),
    ("format_code", "Format a source file.", "path", "Tidy up the layout of {1}."),
    ("kill_job", "Stop a running job.", "job_id", "Stop job {2}."),
    ("track_parcel", "Track a parcel.", "number", "Has parcel {2} arrived?"),
    ("write_file", "Write a file.", "path content", "Write a function on {0} into {1}."),
    ("send_email", "Send an email.", "subject to body", "Email the team about {0}."),
    ("grep", "Search files.", "pattern folder", "Find '{0}' in the folder docs."),
    ("comment", "Comment on a change.", "change_id text", "Praise change {2} in a comment."),
)
_HELD_OUT_EVERY = 5

T = TypeVar("T")
Tool = tuple[str, str, str, str]


class Turn(NamedTuple):
    text: str  # the user's
    calls: bool = False  # whether it asks for a tool that is offered


class Prompt(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    call: tuple[str, str] | None = None  # the tool that it asks for, and what the argument must hold
    think: bool = False
    later: Iterable[Turn] = ()


class Prompts:
    def __init__(self, rng: random.Random, text: str, *, held_out: bool, words: Sequence[str] = ()) -> None:
        """Some prompts quote `text`. `words` are more topics."""

        def own(choices: Sequence[T]) -> list[T]:
            return [each for i, each in enumerate(choices, 1) if (i % _HELD_OUT_EVERY == 0) == held_out]

        self._rng, self._text = rng, text
        self._topics, self._requests, self._tools = own(_TOPICS), own(_REQUESTS), own(_TOOLS)
        self._topics += [word for word in words if word.lower() not in _TOPICS]

    def conversation(self) -> Prompt:
        """It has no end, so its instructions and tools come to lie far back."""
        rng = self._rng
        offered = self._offer() if rng.random() < 0.6 else []
        instruction = rng.choice(_INSTRUCTIONS).format(rng.choice(self._topics).title())
        system, turns = [{"role": "system", "content": instruction}] * (rng.random() < 0.3), self._turns(offered)
        tools = [
            _described(self._renamed(name), text, map(self._renamed, names.split())) for name, text, names, _ in offered
        ]
        return Prompt([*system, _user(next(turns).text)], tools, think=rng.random() < 0.1, later=turns)

    def chat(self) -> Prompt:
        return Prompt([_user(self._request())], [])

    def tool_request(self, *, far: bool) -> Prompt:
        """If the tools are `far`, a text lies between them and the request."""
        offered = self._offer()
        tool = self._rng.choice(offered)
        request, argument = self._asking_for(tool)
        between = [
            _user(f"Keep this for later:\n\n{self._quotation(4000)}"),
            {"role": "assistant", "content": "I will."},
        ]
        tools = [_described(name, text, names.split()) for name, text, names, _ in offered]
        return Prompt([*between * far, _user(request)], tools, (tool[0], argument))

    def _turns(self, offered: Sequence[Tool]) -> Iterator[Turn]:
        rng = self._rng
        while True:
            if offered and rng.random() < 0.6:
                yield Turn(self._asking_for(rng.choice(offered))[0], calls=True)
                result = {"status": rng.choice(["ok", "failed", "pending"]), "id": rng.randrange(10**6)}
                yield Turn(self._quotation() if rng.random() < 0.3 else json.dumps(result))
            elif rng.random() < 0.2:  # mostly for a tool that is not there
                yield Turn(self._asking_for(rng.choice(self._tools))[0])
            else:
                yield Turn(self._request())
                if rng.random() < 0.4:
                    yield Turn(rng.choice(_FOLLOW_UPS))

    def _request(self) -> str:
        rng = self._rng
        if rng.random() < 0.25:
            return "\n\n".join(rng.sample([self._quotation(), rng.choice(_ABOUT_TEXT)], 2))
        return rng.choice(self._requests).format(*rng.sample(self._topics, 2))

    def _offer(self) -> list[Tool]:
        return self._rng.sample(self._tools, self._rng.randint(1, min(6, len(self._tools))))

    def _asking_for(self, tool: Tool) -> tuple[str, str]:
        """A request, and what the call's argument must hold."""
        rng, topic, request = self._rng, self._rng.choice(self._topics), tool[-1]
        values = topic, f"src/{topic.split()[-1].lower()}_{rng.randrange(100)}.py", str(rng.randrange(10**4, 10**7))
        argument = next(values[index] for index in (1, 2, 0) if f"{{{index}}}" in request)
        return request.format(*values), argument.removeprefix("the ")  # a right call may leave that out

    def _renamed(self, name: str) -> str:
        """So that a student must look names up, and cannot learn them by heart."""
        word = self._rng.choice(self._topics).split()[-1].lower()
        return self._rng.choices([name, f"{word}_{name}", f"{name}_{word}"], (3, 1, 1))[0]

    def _quotation(self, shortest: int = 400) -> str:
        start = self._rng.randrange(max(1, len(self._text) - shortest))
        return self._text[start : start + self._rng.randint(shortest, 5000)]


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _described(name: str, description: str, names: Iterable[str]) -> dict[str, Any]:
    properties = {each: {"type": "string"} for each in names}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
