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
    result = front.diff(request.a, request.b)
    return result, result["a"]["length"] + result["b"]["length"]
