"""The fields that every generating endpoint takes, whether or not its protocol defines them."""

import dataclasses
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from hysparse.options import Sampling
from hysparse.server.conversation import Settings
from hysparse.server.json_text import Json
from hysparse.server.protocols.extensions import ExtensionFields
from hysparse.server.protocols.fields import TokenId, at_most
from hysparse.text.template import thinking_variables

_Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(at_most(1 << 16))]


class GenerationFields(ExtensionFields):
    model: str = ""
    stream: bool = False
    ignore_eos: bool = False
    cache_salt: str = ""
    full_compute: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: min(k, 2**31 - 1))] | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases | None = None
    seed: Annotated[int | None, AfterValidator(lambda seed: None if seed == -1 else seed)] = None

    def settings(self, schema: Json | None, **rest: Any) -> Settings:
        return Settings(
            Sampling(**{each.name: getattr(self, each.name) for each in dataclasses.fields(Sampling)}),
            shape=self.shape(schema),
            stop_tokens=self.stop_token_ids,
            allowed_tokens=self.allowed_token_ids,
            min_tokens=0 if self.ignore_eos else self.min_tokens,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            full_compute=self.full_compute,
            **rest,
        )

    def template_variables(self, thinking: bool | None = None) -> Json:
        """`thinking` is what the protocol's own field says."""
        return thinking_variables(thinking) | thinking_variables(self.enable_thinking) | self.chat_template_kwargs
