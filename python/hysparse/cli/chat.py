"""The chat of `hysparse run`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.key_binding import KeyBindings

from hysparse.cli.replies import follow, summary
from hysparse.cli.terminal import note
from hysparse.engine import Engine, Prompt
from hysparse.error import Error
from hysparse.stream import Stream
from hysparse.text.files import read_text
from hysparse.text.special import well_formed

Messages = list[dict[str, str]]

_HELP = """\
/file PATH  add a text file to the next message
/clear      forget the conversation
/exit       leave; so does Ctrl-D
/help       show this
A paste is one message. Alt-Enter starts a new line, Up recalls a message, and Ctrl-C stops a reply."""
_REPLY_ROOM = 1024  # tokens


@dataclass
class _Turn:
    messages: Messages
    has_files: bool


class Chat:
    def __init__(
        self,
        engine: Engine,
        encode: Callable[[Prompt], Sequence[int]],
        start: Callable[[Prompt], Stream],
        system: Messages,
        encoding: str | None,
    ) -> None:
        self._tokenizer = engine.tokenizer
        self._limit = min(engine.info.max_context, engine.info.cache_capacity)
        self._encode, self._start, self._system, self._encoding = encode, start, system, encoding
        self._turns: list[_Turn] = []
        self._files: list[str] = []  # for the next message

    def talk(self, files: str) -> None:
        """`files` is text for the first message, or empty."""
        self._files = [files] if files else []
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
        commands = {"/file": PathCompleter(expanduser=True), "/clear": None, "/exit": None, "/help": None}
        # Its history is not saved, since messages may be private.
        session: PromptSession[str] = PromptSession(
            "> ", key_bindings=keys, completer=NestedCompleter.from_nested_dict(commands), complete_while_typing=False
        )
        note(f"{'Ask about the text. ' if files else ''}/help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                if (line := well_formed(session.prompt())).strip() == "/exit":
                    return
                self._obey(line)
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            except OSError as error:
                if error.filename is None:
                    raise
                note(f"{error.filename}: {error.strerror}")
            except Error as error:
                note(str(error))

    def _obey(self, line: str) -> None:
        match line.strip().split(" ", 1):
            case [""]:
                pass
            case ["/help"]:
                note(_HELP)
            case ["/clear"]:
                self._turns, self._files = [], []
                note("The conversation is forgotten.")
            case ["/file", name] if "\n" not in name:
                # Terminals quote the path of a file that is dropped on them.
                path = Path(os.path.expanduser(name.strip().strip("'\"")))  # noqa: PTH111  (this one cannot fail)
                self._files.append(read_text(path.absolute(), self._encoding))
                note(f"{path} goes with the next message: {len(self._files[-1]):,} characters.")
            case [word] if word[0] == "/" and word[1:].isalpha():
                note(f"{'/file needs a path' if word == '/file' else f'There is no command {word}'}.\n{_HELP}")
            case _:
                self._ask(line)

    def _ask(self, question: str) -> None:
        turn = _Turn([{"role": "user", "content": "\n".join([*self._files, question])}], bool(self._files))
        reply = follow(self._start(self._make_room(turn)), echo=True)
        turn.messages.append({"role": "assistant", "content": reply.text})
        self._turns.append(turn)
        self._files = []
        note(summary(reply))

    def _make_room(self, new: _Turn) -> Messages:
        """Forgets the oldest turns if it must, those with files last. Returns the messages to send."""

        def messages(turns: list[_Turn]) -> Messages:
            return [*self._system, *(message for turn in (*turns, new) for message in turn.messages)]

        def length(turns: list[_Turn]) -> int:
            return len(self._encode(messages(turns)))

        alone = self._tokenizer.far_more_than(self._limit, [new.messages[0]["content"]]) or length([])
        if alone >= self._limit:
            dropped, self._files = " Its files are dropped." if self._files else "", []
            raise Error(f"This message takes about {alone:,} tokens, and the context has {self._limit:,}.{dropped}")
        most, kept = self._limit - min(_REPLY_ROOM, self._limit // 4), self._turns
        if length(kept) > most:
            for turn in sorted(kept, key=lambda each: each.has_files):
                # Forgetting has all the rest read again, so it makes room for many turns.
                if length(kept) <= (most if turn.has_files else most * 2 // 3):
                    break
                kept = [each for each in kept if each is not turn]
        if forgotten := len(self._turns) - len(kept):
            files = sum(turn.has_files for turn in self._turns) > sum(turn.has_files for turn in kept)
            note(f"The context is full, so {forgotten} earlier turns are forgotten{', files too' if files else ''}.")
        self._turns = kept
        return messages(kept)
