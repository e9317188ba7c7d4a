"""This gives failures the shape of OpenAI's errors."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from launch.server.wire import Json, json_response
from pipe.errors import InputError, PipelineError
from pipe.protocol.request import PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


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
    return status, {"error": body}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)
