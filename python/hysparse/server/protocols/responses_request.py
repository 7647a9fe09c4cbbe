"""Requests to OpenAI's /v1/responses."""

from functools import cached_property
from typing import Literal

from pydantic import Field

from hysparse.server.conversation import Conversation, Message, Settings, ToolChoice
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import Fields, Items, Many, TokenCount, Tools, TopLogprobs
from hysparse.server.protocols.generation import GenerationFields
from hysparse.server.protocols.responses_items import EffortFields, History, Named, TextFields


class _ToolSubset(Fields):
    type: Literal["allowed_tools"]
    mode: ToolChoice
    tools: Tools[Named]


class ResponsesRequest(GenerationFields):
    input: Items[Json] | str
    instructions: str | None = None
    tools: Tools[Json] = []
    tool_choice: ToolChoice | _ToolSubset | Named = Field("auto", union_mode="left_to_right")
    parallel_tool_calls: bool = True
    text: TextFields = TextFields()
    reasoning: EffortFields = EffortFields()
    max_output_tokens: TokenCount = None
    top_logprobs: TopLogprobs = 0
    include: Many[str] = []
    metadata: Json = {}
    previous_response_id: str = ""
    stored_conversation: str | Json = Field("", alias="conversation")
    stored_prompt: Json = Field({}, alias="prompt")
    background: bool = False

    @cached_property
    def history(self) -> History:
        opening = [Message("system", self.instructions)] if self.instructions else []
        history = History(opening, self.reasoning.effort, self.text)
        history.declare(self.tools)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            history.add(item, index)
        return history

    def conversation(self) -> Conversation:
        if self.previous_response_id or self.stored_conversation or self.stored_prompt or self.background:
            raise ApiError(
                "nothing is stored, so previous_response_id, conversation, prompt and background are not supported"
            )
        conversation = Conversation(
            self.history.messages,
            [declared.tool for declared in self.history.declared.values()],
            parallel_calls=self.parallel_tool_calls,
            effort=self.history.effort,
            template_variables=self.template_variables(),
        )
        match self.tool_choice:
            case Named() as tool:
                conversation.force_tool(tool.full_name)
            case _ToolSubset(mode=mode, tools=tools):
                conversation.tool_choice, conversation.allowed_tools = mode, [tool.full_name for tool in tools]
            case str(choice):
                conversation.tool_choice = choice
        return conversation

    def generation(self) -> Settings:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.settings(
            self.history.text.format.reply_schema(),
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
        )
