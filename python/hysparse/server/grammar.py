"""What a reply may be, as a grammar that llguidance enforces token by token."""

from llguidance import LLMatcher, LLTokenizer

from hysparse.server.conversation import Conversation, Shape
from hysparse.server.errors import ApiError
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.detection import ReasoningSyntax
from hysparse.server.syntax.harmony import Harmony
from hysparse.server.syntax.lark import ANY_TEXT, GAP, Lark, literal
from hysparse.text import harmony


def needs_grammar(conversation: Conversation, shape: Shape | None) -> bool:
    tools = conversation.callable_tools()
    restricted = len(tools) < len(conversation.tools) or any(tool.strict for tool in tools)
    return restricted or shape is not None or conversation.tool_choice == "required"


def reply_grammar(
    lark: Lark,
    conversation: Conversation,
    shape: Shape | None,
    calls: CallSyntax,
    reasoning: ReasoningSyntax | None,
    in_reasoning: bool,
) -> str:
    """Reasoning stays free. The grammar holds from where it ends."""
    required = conversation.tool_choice == "required"
    if required and not conversation.callable_tools():
        raise ApiError("tool_choice asks for a tool that is not in tools")
    if conversation.reply_start and (required or shape is not None):
        raise ApiError("a reply that is already begun cannot be held to a schema or a tool call")
    if isinstance(calls, Harmony):
        return lark.source(_harmony_reply(lark, conversation, shape, calls))
    answer = lark.rule(_answer(lark, conversation, shape, calls))
    if reasoning is None:
        return lark.source(answer)
    thought = f"{lark.text_through(reasoning.closer)} {GAP}"
    if not in_reasoning:
        thought = f"({lark.markup(reasoning.opener + reasoning.label)} {thought})?"
    return lark.source(f"{thought} {answer}")


def _answer(lark: Lark, conversation: Conversation, shape: Shape | None, calls: CallSyntax) -> str:
    tools = conversation.callable_tools()
    if conversation.tool_choice == "required":
        return f"{lark.markup(calls.opener)} {calls.grammar(lark, tools, conversation.parallel_calls)}"
    if shape is not None:
        text, opening = lark.shaped(shape), lark.markup(calls.opener)
    elif calls.leads_reply:
        text = lark.terminal(rf"{ANY_TEXT} & ~(/\s*/ {literal(calls.opener)} {ANY_TEXT})")
        opening = lark.markup(calls.opener)
    else:
        text, opening = lark.text_without(calls.opener), lark.text_through(calls.opener)
    return f"{text} | {opening} {calls.grammar(lark, tools, conversation.parallel_calls)}" if tools else text


def _harmony_reply(lark: Lark, conversation: Conversation, shape: Shape | None, calls: Harmony) -> str:
    text, tools = lark.text_without(*harmony.ENDERS), conversation.callable_tools()
    if conversation.reply_start:
        return text
    thought, preamble = (
        f"({lark.markup(harmony.CHANNEL + channel + harmony.MESSAGE)} {text} {lark.markup(harmony.NEXT)})?"
        for channel in ("analysis", "commentary")
    )
    if conversation.tool_choice == "required":
        return f"{thought} {calls.grammar(lark, tools, parallel=False)}"
    answer = f"{lark.markup(harmony.FINAL)} {lark.shaped(shape) if shape else text}"
    call = f"| {'' if shape else preamble} {calls.grammar(lark, tools, parallel=False)}" if tools else ""
    return f"{thought} ({answer} {call})"


class Constraint:
    """One generation's place in a grammar."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        self._check()

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()

    def take_back(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise ApiError(f"the schema cannot be enforced: {reason}")
