"""This gives failures the shape of OpenAI's errors, or on its routes of Anthropic's."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from launch.server.wire import Json, json_response
from pipe.errors import InputError, PipelineError
from pipe.protocol.request import PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class PreviousResponseNotFound(InputError):
    """A request goes on from a response that is not stored. Clients know this refusal by its code."""


def describe(error: Exception) -> tuple[int, Json]:
    """Returns the HTTP status and the body for an error."""
    status, message = 500, "the server failed; its log has the cause"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError):
        status, message = 400, str(error)
    elif isinstance(error, PipelineError):
        message = str(error)
        logging.getLogger("pipe").error("a request failed: %s", message)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    body: Json = {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}
    if isinstance(error, PromptTooLong):
        body |= {"code": "context_length_exceeded", "n_prompt_tokens": error.tokens, "n_ctx": error.context}
    elif isinstance(error, PreviousResponseNotFound):
        body |= {"code": "previous_response_not_found", "param": "previous_response_id"}
    return status, {"error": body}


def describe_for_anthropic(error: Exception) -> tuple[int, Json]:
    status, body = describe(error)
    message = body["error"]["message"]
    if isinstance(error, PromptTooLong):  # Claude Code reads both numbers, to tell how much to cut
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum; {message}"
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Exception, path: str) -> Response:
    status, body = (describe_for_anthropic if path.startswith("/v1/messages") else describe)(error)
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)
