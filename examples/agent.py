"""An agent reads files and edits one until a failing test passes. Its old tool results are trimmed on the way.

    hysparse serve --reuse splice
    pip install openai-agents
    python examples/agent.py [http://127.0.0.1:8000/v1]

The agent works in a temporary folder, and the code that it writes runs as you.
"""

import ast
import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import agents
from agents.run import CallModelData, ModelInputData
from openai import AsyncOpenAI
from openai.types.shared import Reasoning

README = """# The module {0}.py

A small library in plain Python, with no dependencies. All its code is in {0}.py.

Each function has a docstring that says what it must return, and one test in test_{0}.py.
The tests are right. When one fails, the function that it calls has a bug.

Keep each fix to one line, and keep the names and parameters of all functions as they are.
"""
PROJECT = {
    "README.md": README.format("cart"),
    "cart.py": '''"""Prices of a shopping cart, in cents."""

FREE_SHIPPING_FROM = 5000
SHIPPING = 499


def subtotal(items):
    """Each item is a pair of a unit price and a quantity."""
    return sum(price + quantity for price, quantity in items)


def shipping(amount):
    """Large orders are sent for free."""
    return 0 if amount >= FREE_SHIPPING_FROM else SHIPPING
''',
    "test_cart.py": """import unittest

from cart import shipping, subtotal


class CartTest(unittest.TestCase):
    def test_subtotal(self):
        self.assertEqual(subtotal([(250, 2), (100, 3)]), 800)

    def test_shipping(self):
        self.assertEqual(shipping(4999), 499)
        self.assertEqual(shipping(5000), 0)
""",
}
INSTRUCTIONS = """You fix bugs in a Python project. Reply with exactly one tool call at a time, and no other text.
1. Call read_file on README.md to learn about the project.
2. Call run_tests to see what fails.
3. Call read_file on the module.
4. Call replace_function with a corrected version of the function that fails."""
MOST_TURNS = 6


@dataclass
class Project:
    folder: Path
    files: dict[str, str]
    log: Callable[[str], None]
    module: str | None = None  # once it has been read
    passed: bool = False
    usages: list[Any] = field(default_factory=list)

    def test(self) -> str:
        for name, text in self.files.items():
            (self.folder / name).write_text(text)
        command = [sys.executable, "-B", "-m", "unittest"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=30)
        self.passed = done.returncode == 0
        lines = done.stderr.replace(f"{self.folder}/", "").splitlines()
        return "\n".join(line for line in lines if line.strip("-=^~.EF ") and not line.startswith("Ran "))


Context = agents.RunContextWrapper[Project]


@agents.function_tool
def run_tests(context: Context) -> str:
    """Run the tests."""
    return context.context.test()


@agents.function_tool
def read_file(context: Context, path: str) -> str:
    """Read a file."""
    files = context.context.files
    if f"test_{path}" in files:
        context.context.module = path
    return files.get(path, f"There is no {path}. The files are {', '.join(files)}.")


# A small model would else edit code that it has not seen. So this tool joins the system prompt part way through.
@agents.function_tool(is_enabled=lambda context, _: context.context.module is not None)
def replace_function(context: Context, bug: str, code: str) -> str:
    """Say in one sentence what the `bug` is, and give the corrected function as `code`. Then the tests run."""
    project = context.context
    (new,) = ast.parse(code).body  # the SDK shows any error to the model
    source = project.files[project.module]
    (old,) = (each for each in ast.parse(source).body if getattr(each, "name", None) == new.name)
    project.files[project.module] = source.replace(ast.get_source_segment(source, old), code.strip())
    return project.test()


def trim_old_results(data: CallModelData[Project]) -> ModelInputData:
    """Only the last file and the last run of the tests stay. The edited history is then simply sent again."""
    items: list[Any] = list(data.model_data.input)
    is_read = {item["call_id"]: item["name"] == "read_file" for item in items if item.get("type") == "function_call"}
    seen = set()
    for index, item in reversed(list(enumerate(items))):
        if item.get("type") == "function_call_output":
            if is_read[item["call_id"]] in seen:
                items[index] = {**item, "output": "[trimmed]"}
            seen.add(is_read[item["call_id"]])
    return ModelInputData(items, data.model_data.instructions)


def stop_once_passed(context: Context, _: object) -> agents.ToolsToFinalOutputResult:
    return agents.ToolsToFinalOutputResult(context.context.passed, "The tests pass.")


class Reporter(agents.RunHooks[Project]):
    async def on_llm_end(self, context: Context, agent: object, response: agents.ModelResponse) -> None:
        usage, reuse = response.usage, response.usage.input_tokens_details
        context.context.usages.append(usage)
        calls = [f"{item.name}({item.arguments})" for item in response.output if item.type == "function_call"]
        spliced = getattr(reuse, "spliced_tokens", 0)
        context.context.log(
            f"{usage.input_tokens} tokens, {reuse.cached_tokens} cached, {spliced} spliced: {' '.join(calls)}"
        )


async def solve(files: dict[str, str], url: str, log: Callable[[str], None] = print, **extra_body: Any) -> Project:
    client = AsyncOpenAI(base_url=url, api_key=os.environ.get("HYSPARSE_API_KEY", "none"), timeout=3600)
    agent = agents.Agent[Project](
        name="Fixer",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel("local", client),
        model_settings=agents.ModelSettings(
            temperature=0,
            max_tokens=200,
            tool_choice="required",
            parallel_tool_calls=False,
            reasoning=Reasoning(effort="none"),
            extra_body=extra_body,
        ),
        tools=[run_tests, read_file, replace_function],
        tool_use_behavior=stop_once_passed,
        reset_tool_choice=False,
    )
    config = agents.RunConfig(call_model_input_filter=trim_old_results, tracing_disabled=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(agents.MaxTurnsExceeded):
        project = Project(Path(folder).resolve(), dict(files), log)
        task = "Read README.md, run the tests, and fix the bug."
        await agents.Runner.run(agent, task, context=project, max_turns=MOST_TURNS, run_config=config, hooks=Reporter())
    return project


if __name__ == "__main__":
    solved = asyncio.run(solve(PROJECT, sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"))
    print("The tests pass." if solved.passed else "The tests still fail.")
    sys.exit(not solved.passed)
