"""Fields that vLLM, SGLang and llama.cpp add. Each changes the result, so it is either honoured or refused."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from hysparse.server import json_text
from hysparse.server.conversation import Shape
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import Fields, Many, TokenId

# With the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "length_penalty"], (1,)),
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"], (0,)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim"], (False,)),
    **dict.fromkeys(["bad_words", "logits_processors", "lora", "mcp_servers"], ([],)),
    **dict.fromkeys(["chat_template", "structural_tag", "lora_path", "audio", "truncate_prompt_tokens"], ("",)),
    "top_n_sigma": (-1, 0),
    "modalities": (["text"], []),
}
_ALIASES = {"repeat_penalty": "repetition_penalty", "n_predict": "max_tokens", "min_new_tokens": "min_tokens"}

_Schema = Annotated[Json, BeforeValidator(lambda value: json_text.loads(value) if isinstance(value, str) else value)]


class _StructuredOutputs(Fields):
    definition: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    structural_tag: None = None


class ExtensionFields(Fields):
    stop_token_ids: Many[TokenId] = []
    allowed_token_ids: Many[TokenId] = []
    min_tokens: int = Field(0, ge=0)
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    json_schema: _Schema | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, harmless in _UNSUPPORTED.items():
            if data.get(name) not in (None, *harmless):
                raise ApiError(f"{name} is not supported")
        return {ours: data[theirs] for theirs, ours in _ALIASES.items() if data.get(theirs) is not None} | data

    def shape(self, schema: Json | None) -> Shape | None:
        """`schema` is what the protocol's own field asks for."""
        outputs = self.structured_outputs
        any_object = {"type": "object"} if outputs.json_object else None
        schemas = (schema, self.guided_json, self.json_schema, outputs.definition, any_object)
        asked = [Shape("json", each) for each in schemas if each is not None]
        asked += [Shape("regex", each) for each in (self.guided_regex, self.regex, outputs.regex) if each]
        asked += [Shape("choice", each) for each in (self.guided_choice, outputs.choice) if each is not None]
        asked += [
            Shape("grammar", each) for each in (self.guided_grammar, self.grammar, self.ebnf, outputs.grammar) if each
        ]
        if len(asked) > 1 and asked[0] == Shape("json", {"type": "object"}) and asked[1].kind == "json":
            del asked[0]
        if any(each != asked[0] for each in asked):
            raise ApiError("a reply can follow only one schema, pattern, grammar or list of choices")
        return asked[0] if asked else None
