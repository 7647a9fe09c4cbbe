"""Refusals, before a protocol gives them its own shape."""

import logging
import traceback

from hysparse.error import Error

_STATUS_OF_KIND = {"queue_full": 429, "out_of_memory": 503, "device": 500}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class PromptTooLongError(ApiError):
    """Clients recognise this wording and this code, and compact their history."""

    def __init__(self, tokens: int, maximum: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {maximum} maximum", code="context_length_exceeded")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Error):
        code = "context_length_exceeded" if error.kind == "context_length" else None
        return ApiError(str(error), _STATUS_OF_KIND.get(error.kind, 400), code)
    # An exception's own message may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("unexpected %s\n%s", type(error).__name__, frames)
    return ApiError("the server failed; its log says where", 500)
