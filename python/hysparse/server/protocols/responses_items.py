"""The items and tools of a request to OpenAI's /v1/responses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from hysparse.server import json_text
from hysparse.server.conversation import Message, Tool, ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.protocols.client_tools import FREE_TEXT, OPENAI_TOOLS
from hysparse.server.protocols.content import Arguments, Content, Parts
from hysparse.server.protocols.fields import Fields, Many, ToolName, make_tool, validate
from hysparse.server.protocols.openai import FormatFields

_NEEDS_A_SCREEN = ("computer", "computer_use_preview")


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    kind: str
    name: str = ""
    namespace: str = ""


class Named(Fields):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """A tool that OpenAI defines has only its type."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name or self.type.removesuffix("_call")


class TextFields(Fields):
    format: FormatFields = FormatFields()


class EffortFields(Fields):
    effort: str | None = None


class _Tool(Named):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    tools: Many[Json] = []


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = Parts()


class _AgentMessage(Fields):
    author: str = "another agent"
    content: Content = Parts()


class _Reasoning(Fields):
    content: Content = Parts()
    summary: Content = Parts()


class _Call(Named):
    call_id: str = ""
    arguments: Arguments = {}
    input: str | None = None
    action: Json | None = None
    operation: Json | None = None

    def call(self) -> ToolCall:
        typed = self.action or self.operation or {}
        known = OPENAI_TOOLS[self.full_name].parameters["properties"] if self.full_name in OPENAI_TOOLS else {}
        arguments = {name: value for name, value in typed.items() if name in known and value is not None}
        return ToolCall(
            self.full_name, arguments or self.arguments if self.input is None else {"input": self.input}, self.call_id
        )


class _Output(Fields):
    id: str = ""
    call_id: str = ""
    status: str = ""
    output: Content = Parts()


class _Ending(Fields):
    exit_code: int | None = None


class _Printed(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: _Ending = _Ending()


class _ShellOutput(Fields):
    call_id: str = ""
    output: Many[_Printed] = []

    def text(self) -> str:
        endings = (
            "Timed out." if (code := each.outcome.exit_code) is None else f"Exit code {code}." for each in self.output
        )
        printed = ((each.stdout, each.stderr, ending) for each, ending in zip(self.output, endings, strict=True))
        return "\n".join(text for texts in printed for text in texts if text)


class _MoreTools(Fields):
    call_id: str = ""
    tools: Many[Json] = []


class _Update(Fields):
    reasoning: EffortFields = EffortFields()
    text: TextFields | None = None
    tools: Any = Field(None, max_length=0)


def declarations(tools: list[Json], namespace: str = "") -> Iterator[Declared]:
    """Hosted tools, such as web search, are left out."""
    for index, data in enumerate(tools):
        kind = str(data.get("type", "function"))
        if kind in _NEEDS_A_SCREEN:
            raise ApiError(f"the tool {kind} is not supported")
        if kind in OPENAI_TOOLS:
            environment = data.get("environment")
            if not isinstance(environment, dict) or environment.get("type") == "local":
                yield Declared(OPENAI_TOOLS[kind], kind)
        elif kind in ("function", "custom", "namespace") or (kind, data.get("execution")) == ("tool_search", "client"):
            name = {"name": kind} if kind == "tool_search" else {}
            fields = validate(_Tool, {**data, **name, "namespace": namespace}, "tools", index)
            if kind == "namespace":
                yield from declarations(fields.tools, fields.full_name)
                continue
            parameters = FREE_TEXT if kind == "custom" else fields.parameters
            tool = make_tool(fields.full_name, fields.description, parameters, fields.strict)
            yield Declared(tool, kind, fields.name, namespace)


@dataclass
class History:
    """What the items add up to. Some of them change the request's own settings."""

    messages: list[Message]
    effort: str | None
    text: TextFields
    declared: dict[str, Declared] = field(default_factory=dict)

    def declare(self, tools: list[Json]) -> list[str]:
        added = {each.tool.name: each for each in declarations(tools)}
        self.declared |= added
        return [*added]

    def add(self, item: Json, index: int) -> None:
        place = ("input", index)
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                self._add_message(validate(_Message, item, *place))
            case "agent_message":
                sent = validate(_AgentMessage, item, *place)
                self.messages.append(Message("user", f"From {sent.author}:\n{sent.content.text}"))
            case "reasoning":
                reasoning = validate(_Reasoning, item, *place)
                if text := reasoning.content.text or reasoning.summary.text:
                    self._assistant_turn().reasoning += text
            case "tool_search_call" | "tool_search_output" if item.get("execution") != "client":
                self.declare(validate(_MoreTools, item, *place).tools)
            case (
                "function_call"
                | "custom_tool_call"
                | "shell_call"
                | "local_shell_call"
                | "apply_patch_call"
                | "tool_search_call"
            ):
                self._assistant_turn().calls.append(validate(_Call, item, *place).call())
            case (
                "function_call_output"
                | "custom_tool_call_output"
                | "local_shell_call_output"
                | "apply_patch_call_output"
            ):
                output = validate(_Output, item, *place)
                text = f"Failed. {output.output.text}" if output.status == "failed" else output.output.text
                self.messages.append(Message("tool", text or output.status, call_id=output.call_id or output.id))
            case "shell_call_output":
                printed = validate(_ShellOutput, item, *place)
                self.messages.append(Message("tool", printed.text(), call_id=printed.call_id))
            case "additional_tools":
                self.declare(validate(_MoreTools, item, *place).tools)
            case "tool_search_output":
                found = validate(_MoreTools, item, *place)
                self.messages.append(Message("tool", json_text.dumps(self.declare(found.tools)), call_id=found.call_id))
            case "configuration_update":
                update = validate(_Update, item, *place)
                self.effort, self.text = update.reasoning.effort or self.effort, update.text or self.text
            case "item_reference" | "compaction" | "compaction_trigger":
                raise ApiError(f"input.{index}: nothing is stored or compacted, so send the items themselves")
            case _:
                pass  # the work of a hosted tool

    def _add_message(self, message: _Message) -> None:
        if message.role != "assistant":
            return self.messages.append(message.content.message("user" if message.role == "user" else "system"))
        turn = self._assistant_turn()
        turn.content = "\n".join(filter(None, (turn.content, message.content.text)))
        turn.reasoning += message.content.reasoning
        return None

    def _assistant_turn(self) -> Message:
        """One reply of the model comes back as several items."""
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant"))
        return self.messages[-1]
