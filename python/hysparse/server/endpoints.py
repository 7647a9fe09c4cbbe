"""Joins each protocol's request and writer to the service. These functions block, and run on worker threads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hysparse.server.json_text import Json
from hysparse.server.protocols.chat import ChatWriter
from hysparse.server.protocols.chat_request import ChatRequest
from hysparse.server.protocols.completions import CompletionRequest, CompletionWriter
from hysparse.server.protocols.fields import validate
from hysparse.server.protocols.generation import GenerationFields
from hysparse.server.protocols.messages import MessagesWriter
from hysparse.server.protocols.messages_request import MessagesRequest
from hysparse.server.protocols.responses import ResponsesWriter
from hysparse.server.protocols.responses_request import ResponsesRequest
from hysparse.server.protocols.tokens import detokenize, tokenize
from hysparse.server.protocols.writer import Writer
from hysparse.server.service import Order, Service


@dataclass
class Work:
    orders: list[Order]
    writer: Writer
    streamed: bool


Endpoint = Callable[[Service, Any], Work | Json]
RequestT = TypeVar("RequestT", bound=GenerationFields)


def _read(kind: type[RequestT], service: Service, body: Any) -> RequestT:
    request = validate(kind, body)
    request.model = service.model_name  # any name reaches it, and the reply says who answered
    return request


def _chat(service: Service, body: Any) -> Work:
    request = _read(ChatRequest, service, body)
    return Work(service.reply(request.conversation(), request.generation()), ChatWriter(request), request.stream)


def _completions(service: Service, body: Any) -> Work:
    request = _read(CompletionRequest, service, body)
    return Work(service.complete(request.prompt, request.generation()), CompletionWriter(request), request.stream)


def _responses(service: Service, body: Any) -> Work:
    request = _read(ResponsesRequest, service, body)
    return Work(service.reply(request.conversation(), request.generation()), ResponsesWriter(request), request.stream)


def _messages(service: Service, body: Any) -> Work:
    request = _read(MessagesRequest, service, body)
    orders = service.reply(request.conversation(), request.generation())
    return Work(orders, MessagesWriter(request.model, len(orders[0].prompt)), request.stream)


def _count_tokens(service: Service, body: Any) -> Json:
    return {"input_tokens": len(service.encode(validate(MessagesRequest, body).conversation()))}


ENDPOINTS: dict[str, Endpoint] = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completions,
    "/v1/responses": _responses,
    "/v1/messages": _messages,
    "/v1/messages/count_tokens": _count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}
