"""The OpenAPI document, from the route tables and the wire types."""

from typing import Any

import msgspec

from foreword import __version__
from foreword.protocol.requests import JsonObject
from foreword.protocol.responses import ErrorResponse
from foreword.server.routes import PLAIN, POSTS

_ERRORS = {"4XX": "The request is refused", "5XX": "The server is overloaded, or its engine failed"}


def document() -> JsonObject:
    schemas: JsonObject = {}

    def content(kind: Any) -> JsonObject:
        if kind is None:
            return {}
        (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(components)
        return {"content": {"application/json": {"schema": schema}}}

    def operation(summary: str, response: Any) -> JsonObject:
        errors = {status: {"description": text, **content(ErrorResponse)} for status, text in _ERRORS.items()}
        return {"summary": summary, "responses": {"200": {"description": "OK", **content(response)}, **errors}}

    paths: JsonObject = {}
    for path, plain in PLAIN.items():
        parameters = [{"name": "model", "in": "query", "schema": {"type": "string"}}] if plain.of_model else []
        paths[path] = {plain.method.lower(): {**operation(plain.summary, plain.response), "parameters": parameters}}
    for path, route in POSTS.items():
        body = {"required": True, **content(route.request)}
        paths[path] = {"post": {**operation(route.summary, route.response), "requestBody": body}}
        if route.handle is None:
            paths[path]["post"]["responses"]["200"]["content"]["text/event-stream"] = {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foreword", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas},
    }
