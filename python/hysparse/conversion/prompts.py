"""What the teacher is asked. Held-out prompts have topics, requests and tools of their own."""

import json
import random
from collections.abc import Sequence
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
)
_INSTRUCTIONS = (
    "Always answer in French.",
    "You are {0}, a terse assistant. Sign each reply with your name.",
    "Answer in at most three sentences.",
    "Reply with one JSON object and nothing else.",
    "Begin each reply with the word {0}.",
    "You are a careful engineer. Reason step by step, and use a tool if one helps.",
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

Messages = list[dict[str, Any]]
T = TypeVar("T")


class Prompt(NamedTuple):
    messages: Messages
    tools: list[dict[str, Any]]
    call: tuple[str, str] | None = None  # the tool that it asks for, and what the argument must hold
    think: bool = False


class Prompts:
    def __init__(self, rng: random.Random, text: str, *, held_out: bool, words: Sequence[str] = ()) -> None:
        """Some prompts quote `text`. `words` are more topics."""

        def own(choices: Sequence[T]) -> list[T]:
            return [each for i, each in enumerate(choices, 1) if (i % _HELD_OUT_EVERY == 0) == held_out]

        self._rng, self._text, self._exchanges = rng, text, list[Messages]()
        self._topics, self._requests, self._tools = own(_TOPICS), own(_REQUESTS), own(_TOOLS)
        self._topics += [word for word in words if word.lower() not in _TOPICS]

    def remember(self, prompt: Prompt, reply: str) -> None:
        """Later prompts quote short exchanges, or go on from them."""
        request = prompt.messages[0]["content"]
        if len(prompt.messages) == 1 and len(request) < 200 and not (prompt.tools or prompt.think):
            self._exchanges.append([*prompt.messages, {"role": "assistant", "content": reply}])

    def any(self) -> Prompt:
        rng = self._rng
        prompt = rng.choices([self.chat, self._follow_up, self.tool_request, self._tool_result], (12, 2, 3, 1))[0]()
        if rng.random() < 0.15:
            instruction = rng.choice(_INSTRUCTIONS).format(rng.choice(self._topics).title())
            prompt.messages.insert(0, {"role": "system", "content": instruction})
        return prompt._replace(think=rng.random() < 0.1)

    def chat(self) -> Prompt:
        rng = self._rng
        request = rng.choice(self._requests).format(*rng.sample(self._topics, 2))
        if rng.random() < 0.25:
            request = "\n\n".join(rng.sample([self._quotation(), rng.choice(_ABOUT_TEXT)], 2))
        return Prompt([{"role": "user", "content": request}], [])

    def tool_request(self) -> Prompt:
        """In half of these, a text lies between the tools and the request."""
        rng, topic = self._rng, self._rng.choice(self._topics)
        offered = rng.sample(self._tools, rng.randint(1, min(6, len(self._tools))))
        name, _, _, request = rng.choice(offered)
        values = topic, f"src/{topic.split()[-1].lower()}_{rng.randrange(100)}.py", str(rng.randrange(10**4, 10**7))
        argument = next(values[index] for index in (1, 2, 0) if f"{{{index}}}" in request)
        argument = argument.removeprefix("the ")  # a right call may leave it out
        messages = [{"role": "user", "content": request.format(*values)}]
        if rng.random() < 0.5:
            quoted = {"role": "user", "content": f"Keep this for later:\n\n{self._quotation()}"}
            messages[:0] = quoted, {"role": "assistant", "content": "I will."}
        return Prompt(messages, [_described(*each[:3]) for each in offered], (name, argument))

    def _tool_result(self) -> Prompt:
        messages, tools, call, _ = self.tool_request()
        assert call is not None
        arguments = {parameters.split()[0]: call[1] for name, _, parameters, _ in self._tools if name == call[0]}
        function = {"name": call[0], "arguments": json.dumps(arguments)}
        result = {"status": self._rng.choice(["ok", "failed", "pending"]), "id": self._rng.randrange(10**6)}
        content = self._rng.choice([json.dumps(result | arguments), self._quotation()])
        called = {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
        return Prompt([messages[-1], called, {"role": "tool", "tool_call_id": "call00001", "content": content}], tools)

    def _follow_up(self) -> Prompt:
        if not self._exchanges:
            return self.chat()
        return Prompt([*self._history(), {"role": "user", "content": self._rng.choice(_FOLLOW_UPS)}], [])

    def _history(self) -> Messages:
        return [each for exchange in self._rng.choices(self._exchanges, k=self._rng.randint(1, 4)) for each in exchange]

    def _quotation(self) -> str:
        if self._exchanges and self._rng.random() < 0.6:
            return "\n\n".join(each["content"] for each in self._history()[1::2])
        start = self._rng.randrange(len(self._text))
        return self._text[start : start + self._rng.randint(400, 6000)]


def _described(name: str, description: str, names: str) -> dict[str, Any]:
    properties = {each: {"type": "string"} for each in names.split()}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
