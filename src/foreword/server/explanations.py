"""The routes that say where a prompt's tokens came from, and where two prompts part."""

from msgspec import Struct

from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.protocol.requests import ChatRequest, JsonObject


class DiffRequest(Struct):
    """Two chat requests for one model, which may be named here or in either."""

    a: ChatRequest
    b: ChatRequest
    model: str | None = None

    def __post_init__(self) -> None:
        self.model = self.model or self.a.model or self.b.model
        for side, request in (("a", self.a), ("b", self.b)):
            if request.model and request.model != self.model:
                raise RequestError("both requests must be for one model. Give them the same name.", f"{side}.model")


def explain(front: Frontend, request: ChatRequest, _: str) -> tuple[JsonObject, int]:
    result = front.explain(request)
    return result, len(result["token_ids"])


def diff(front: Frontend, request: DiffRequest, _: str) -> tuple[JsonObject, int]:
    try:
        result = front.diff(request.a, request.b)
    except RequestError:
        _check(front, request.a, "a")
        _check(front, request.b, "b")
        raise
    return result, result["a"]["length"] + result["b"]["length"]


def _check(front: Frontend, request: ChatRequest, side: str) -> None:
    """Raises the request's own error, if it has one, with the field's path from the top of the body."""
    try:
        front.explain(request)
    except RequestError as error:
        raise error.at(f"{side}.{error.param}" if error.param else side) from None
