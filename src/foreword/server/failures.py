"""Turns errors into statuses, and logs them without their messages, which could quote a prompt."""

import re
import traceback
from logging import ERROR, INFO
from pathlib import Path

from foreword.engines import EngineError
from foreword.errors import RequestError
from foreword.protocol.parsing import too_deep
from foreword.protocol.responses import ErrorInfo, ErrorResponse, to_json
from foreword.server.capacity import out_of_memory
from foreword.server.exchange import JSON, Response
from foreword.server.routes import POSTS
from foreword.telemetry.lines import Scope, emit, logger

CLIENT_LEFT = 499  # as nginx counts it
_STATUSES = {
    "unauthorized": (401, "AuthenticationError"),
    "forbidden": (403, "PermissionDeniedError"),
    "model_not_found": (404, "NotFoundError"),
    "route_not_found": (404, "NotFoundError"),
    "no_engine": (404, "NotFoundError"),
    "method_not_allowed": (405, "MethodNotAllowedError"),
    "client_timeout": (408, "RequestTimeoutError"),
    "body_too_large": (413, "RequestTooLargeError"),
    "engine_busy": (429, "RateLimitError"),
    "head_too_large": (431, "RequestTooLargeError"),
    "engine_failed": (502, "BadGatewayError"),
    "overloaded": (503, "ServiceUnavailableError"),
    "engine_unavailable": (503, "ServiceUnavailableError"),
    "engine_timeout": (504, "GatewayTimeoutError"),
}
_RETRY_SOON = (*JSON, (b"retry-after", b"1"))
_HEADERS = {401: (*JSON, (b"www-authenticate", b"Bearer")), 429: _RETRY_SOON, 503: _RETRY_SOON}
_FIELDS = frozenset(name for route in POSTS.values() for name in route.request.__struct_fields__)


def error_response(error: Exception) -> Response:
    if isinstance(error, MemoryError):
        error = out_of_memory()
    elif isinstance(error, RecursionError):  # JSON that could just be read may be too deep to write
        error = too_deep()
    if not isinstance(error, RequestError | EngineError):
        return Response(500, to_json(ErrorResponse(ErrorInfo("Internal error.", "InternalServerError", None, 500))))
    status, kind = _STATUSES.get(error.code, (400, "BadRequestError"))
    info = ErrorInfo(error.message, kind, getattr(error, "param", None), status)
    return Response(status, to_json(ErrorResponse(info)), _HEADERS.get(status, JSON))


def log_failure(error: Exception, status: int, scope: Scope, logs_refusals: bool) -> None:
    """An engine's error is not logged here, as it is a generation's ending."""
    if isinstance(error, RequestError):
        if logs_refusals and logger.isEnabledFor(INFO):
            field = re.split(r"\W", error.param or "")[0]  # deeper keys are the caller's words
            fields = {"status": status, "error": error.code, "field": field if field in _FIELDS else None}
            emit(INFO, "request.refused", scope, fields)
    elif not isinstance(error, EngineError) and logger.isEnabledFor(ERROR):
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames]
        emit(ERROR, "request.failed", scope, {"status": status, "error": type(error).__name__, "places": places})
