"""What the teacher is asked. Held-out prompts have topics and tools of their own."""

import json
import random
from typing import Any, NamedTuple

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
)
_ABOUT_TEXT = ("Summarise this.", "Explain what this does.", "What could be improved here?", "List the names in this.")
# A name, what it does, its parameter, and a request for it.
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
)
_HELD_OUT_EVERY = 5


class Prompt(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    call: tuple[str, str] | None = None  # the tool that it asks for, and what the argument must hold


class Prompts:
    def __init__(self, rng: random.Random, text: str, *, held_out: bool) -> None:
        """Some prompts quote `text`."""
        self._rng, self._text = rng, text
        self._topics = [each for i, each in enumerate(_TOPICS, 1) if (i % _HELD_OUT_EVERY == 0) == held_out]
        self._tools = [each for i, each in enumerate(_TOOLS, 1) if (i % _HELD_OUT_EVERY == 0) == held_out]

    def any(self) -> Prompt:
        return self._rng.choices([self.chat, self.tool_request, self._tool_result], (8, 1, 1))[0]()

    def chat(self) -> Prompt:
        rng = self._rng
        request = rng.choice(_REQUESTS).format(*rng.sample(self._topics, 2))
        if rng.random() < 0.25:
            start = rng.randrange(len(self._text))
            request = f"{self._text[start : start + rng.randint(400, 4000)]}\n\n{rng.choice(_ABOUT_TEXT)}"
        return Prompt([{"role": "user", "content": request}], [])

    def tool_request(self) -> Prompt:
        rng, topic = self._rng, self._rng.choice(self._topics)
        offered = rng.sample(self._tools, rng.randint(1, min(6, len(self._tools))))
        name, _, _, request = rng.choice(offered)
        values = topic, f"src/{topic.split()[-1].lower()}_{rng.randrange(100)}.py", str(rng.randrange(10**4, 10**7))
        argument = next(value for index, value in enumerate(values) if f"{{{index}}}" in request)
        argument = argument.removeprefix("the ")  # a right call may leave it out
        tools = [_described(*each[:3]) for each in offered]
        return Prompt([{"role": "user", "content": request.format(*values)}], tools, (name, argument))

    def _tool_result(self) -> Prompt:
        messages, tools, call = self.tool_request()
        assert call is not None
        arguments = {parameter: call[1] for name, _, parameter, _ in self._tools if name == call[0]}
        function = {"name": call[0], "arguments": json.dumps(arguments)}
        result = {"status": self._rng.choice(["ok", "failed", "pending"]), "id": self._rng.randrange(10**6)}
        called = {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
        answered = {"role": "tool", "tool_call_id": "call00001", "content": json.dumps(result | arguments)}
        return Prompt([*messages, called, answered], tools)


def _described(name: str, description: str, parameter: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
