"""The chat of `hysparse run`, on a terminal."""

import contextlib
import os

import pexpect

FACT = "The port for billing is 48213."
QUESTION = "What is the port for billing?"


@contextlib.contextmanager
def chat(command, *arguments):
    """Gives a function that types a line, and waits for each of the expected texts."""
    arguments = ["run", "-m", "needle-4m", "--max-tokens", "40", *map(str, arguments)]
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(command.program, arguments, env=variables, encoding="utf-8", timeout=60) as terminal:

        def say(line, *expected):
            terminal.expect_exact("\x1b[?2004h")  # the prompt asks for pastes to be marked
            terminal.send(line + "\r")
            for text in expected:
                terminal.expect_exact(text)

        yield say
        say("/exit")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_a_paste_is_one_message_and_history_and_commands_work(command, tmp_path):
    (tmp_path / "my notes.txt").write_text("The port for search is 9207.\r\n", encoding="utf-8-sig")
    pasted = f"one\n{FACT}\n{QUESTION}"
    with chat(command) as say:
        say(f"\x1b[200~{pasted}\x1b[201~", f"Read {len(pasted) + 3} tokens in")
        say(QUESTION, FACT, "cached)")
        say("/clear", "forgotten")
        say("\x1b[A\x1b[A", f"Read {len(QUESTION) + 3} tokens")
        say("/help", "/file PATH")
        say("/fil", "no command /fil")
        say(f"/file {tmp_path}/none.txt", "No such file")
        say(f"/file '{tmp_path}/my notes.txt'", "29 characters")
        say("What is the port for search?", "9207")


def test_a_file_is_asked_about_and_outlasts_a_full_context(command, tmp_path):
    (tmp_path / "notes.txt").write_text(FACT)
    with chat(command, "--file", tmp_path / "notes.txt", "--max-context", 512) as say:
        say(QUESTION, FACT)
        say("x" * 600, "the context has 512")
        say("word " * 35, "Read")
        say("more " * 35, "The context is full", "Read")
        say(QUESTION, FACT)
