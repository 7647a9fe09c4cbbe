"""Finds a model's syntaxes in its chat template, since one family can have several."""

from dataclasses import dataclass

from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.gemma_calls import Gemma
from hysparse.server.syntax.harmony import Harmony
from hysparse.server.syntax.json_calls import Hermes, Llama, Mistral, MistralList
from hysparse.server.syntax.xml_calls import Xml


@dataclass(frozen=True)
class ReasoningSyntax:
    opener: str
    closer: str
    ending: str  # the closer as templates write it after no reasoning
    label: str = ""  # follows the opener


_REASONING = (
    ReasoningSyntax("<think>", "</think>", "\n</think>\n\n"),
    ReasoningSyntax("[THINK]", "[/THINK]", "[/THINK]"),
    ReasoningSyntax("<|channel>", "<channel|>", "<channel|>", label="thought"),
)

# Each syntax, and what gives it away where a template has written the call probe(key="value").
_CALLS: tuple[tuple[str, CallSyntax], ...] = (
    ("<parameter=key>\nvalue", Xml(padding="\n")),
    ("<parameter=key>value", Xml(padding="")),
    ("<|tool_call>call:probe", Gemma()),
    ("to=functions.probe", Harmony()),
    ("[TOOL_CALLS]probe", Mistral()),
    ("[TOOL_CALLS]", MistralList()),
    ('<tool_call>\n{"name": "probe"', Hermes()),
    ('{"name": "probe", "parameters": {"key"', Llama()),
)


def reasoning_syntax(template_source: str) -> ReasoningSyntax | None:
    return next((syntax for syntax in _REASONING if syntax.opener in template_source), None)


def call_syntax(rendered_probe: str) -> CallSyntax | None:
    return next((syntax for sign, syntax in _CALLS if sign in rendered_probe), None)
