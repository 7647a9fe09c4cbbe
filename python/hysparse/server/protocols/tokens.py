"""vLLM's /tokenize and /detokenize."""

from typing import Any

from hysparse.server.errors import ApiError, PromptTooLongError
from hysparse.server.json_text import Json
from hysparse.server.protocols.chat_request import ChatRequest
from hysparse.server.protocols.fields import Fields, Many, TokenId, validate
from hysparse.server.service import Service

_LEAST_LIMIT = 1 << 20  # tokens; clients count a text to find out whether it fits


class _Wanted(Fields):
    return_token_strs: bool = False


class _Text(Fields):
    prompt: str
    add_special_tokens: bool = True


class _Tokens(Fields):
    tokens: Many[TokenId]


def tokenize(service: Service, body: Any) -> Json:
    """Gives the ids that a completion or a chat completion would read."""
    wanted, tokenizer, limit = validate(_Wanted, body), service.tokenizer, max(_LEAST_LIMIT, service.max_prompt)
    if body.get("messages") is not None:
        ids = service.dialect.encode(validate(ChatRequest, body).conversation(), limit)
    else:
        text = validate(_Text, body)
        if estimate := tokenizer.far_more_than(limit, [text.prompt]):
            raise PromptTooLongError(estimate, limit)
        ids = tokenizer.encode(text.prompt, parse_special=True, bos=text.add_special_tokens)
    spellings = tokenizer.spellings(ids) if wanted.return_token_strs else None
    return {"count": len(ids), "max_model_len": service.max_prompt, "tokens": ids.tolist(), "token_strs": spellings}


def detokenize(service: Service, body: Any) -> Json:
    tokens = validate(_Tokens, body).tokens
    if max(tokens, default=0) >= service.tokenizer.size:
        raise ApiError(f"tokens has an id outside the vocabulary of {service.tokenizer.size}")
    return {"prompt": service.tokenizer.decode(tokens, keep_special=True)}
