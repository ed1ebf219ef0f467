"""Checks tool definitions and past calls, and converts them as far as the template needs."""

import json
from hashlib import blake2b
from typing import Any

import msgspec

from foreword.chat.traits import Traits
from foreword.errors import RequestError
from foreword.protocol.requests import JsonObject

SHORT_ID_LENGTH = 9
_ID_TYPES = frozenset([str, type(None)])
_decode = msgspec.json.Decoder().decode


def check_tools(tools: list[JsonObject]) -> None:
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type") not in ("function", None):
            raise RequestError("only tools of type 'function' are supported.", f"tools[{index}].type")
        if type(function) is not dict:
            raise RequestError('a tool is {"type": "function", "function": {"name": ...}}.', f"tools[{index}].function")
        if type(name := function.get("name")) is not str or not name:
            raise RequestError("it must be a string that is not empty.", f"tools[{index}].function.name")
        if type(function.get("parameters") or {}) is not dict:
            raise RequestError("it must be a JSON Schema object.", f"tools[{index}].function.parameters")
        if type(function.get("description") or "") is not str:
            raise RequestError("it must be a string.", f"tools[{index}].function.description")


def fit_tools(tools: list[JsonObject], traits: Traits) -> list[JsonObject]:
    check_tools(tools)
    if not traits.tool_defaults:
        return tools
    return [_with_defaults(tool, traits.tool_defaults) for tool in tools]


def _with_defaults(tool: JsonObject, defaults: JsonObject) -> JsonObject:
    function = dict(tool["function"])
    for key in ("description", "parameters"):
        if key in defaults and function.get(key) is None:
            function[key] = defaults[key]
    if "properties" in defaults and (parameters := function.get("parameters")) is not None:
        parameters = parameters or {}  # PHP writes an empty object as []
        function["parameters"] = {**parameters, "properties": parameters.get("properties") or {}}
    return {**tool, "function": function, **({"type": "function"} if "type" in defaults else {})}


def short_id(call_id: str) -> str:
    if len(call_id) == SHORT_ID_LENGTH:
        return call_id
    return blake2b(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def fit_call(call: Any, traits: Traits, message: int, position: int) -> tuple[JsonObject, str]:
    """The call, and the kind of its arguments: "empty", "object", "string" or "other"."""
    function = call.get("function") if type(call) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str or type(call.get("id")) not in _ID_TYPES:
        raise RequestError(
            'a call is {"id": "...", "type": "function", "function": {"name": "...", "arguments": "..."}}.',
            f"messages[{message}].tool_calls[{position}]",
        )
    sent = function.get("arguments")
    arguments = sent if type(sent) is str and traits.arguments != "object" else _converted(sent, traits)
    if arguments is not sent:
        call = call.copy()
        call["function"] = function = function.copy()
        function["arguments"] = arguments
    if traits.calls_need_type and call.get("type") is None:
        call = {**call, "type": "function"}
    if traits.short_call_ids:
        call = {**call, "id": short_id(call.get("id") or f"{message}.{position}")}
    if type(arguments) is dict:
        return call, "object" if arguments else "empty"
    return call, "string" if type(arguments) is str else "other"


def _converted(arguments: Any, traits: Traits) -> Any:
    """Blank and null arguments are an empty object. Text that is not JSON stays as it is."""
    if type(arguments) is str:
        try:
            arguments = _decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            arguments = arguments if arguments.strip() else None
    if arguments is None:
        arguments = {}
    return json.dumps(arguments, ensure_ascii=False) if traits.arguments == "string" else arguments
