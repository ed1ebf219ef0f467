"""Reads what a request demands of the reply, and refuses what is invalid or impossible."""

from typing import Any

import msgspec

from foreword.constraints.constraint import Demands
from foreword.constraints.grammar import Foreign, Json, Node, Regex, one_of
from foreword.constraints.schema import MAX_PARTS, Schema, is_regex, too_many_parts
from foreword.errors import RequestError
from foreword.formats.tools import tool_choice
from foreword.protocol.requests import ChatFields, JsonObject, PromptRequest

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_MODIFIERS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_MAX_BYTES = 4 << 20


class _Reader:
    """Reads the schemas of one request, which share the limits."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._bytes = self._parts = 0

    def weigh(self, value: Any, param: str) -> None:
        try:
            self._bytes += len(msgspec.json.encode(value))
        except (RecursionError, UnicodeEncodeError):
            raise RequestError("it is nested too deeply, or its text is not valid Unicode.", param) from None
        if self._bytes > _MAX_BYTES:
            raise RequestError(f"the request's constraints may take {_MAX_BYTES >> 20} MiB. Shorten them.", param)

    def schema(self, value: Any, param: str, is_strict: bool) -> Schema:
        schema = Schema(value, param)
        self._parts += len(schema.nodes)
        if self._parts > MAX_PARTS:
            raise too_many_parts(param)
        if is_strict:
            self.notes += [f"{it}: enforced as written, so with optional or extra keys." for it in schema.strict_gaps()]
        return schema

    def parameters(self, value: Any, param: str, is_strict: bool) -> Schema:
        self.weigh(value, param)
        schema = self.schema(value, param, is_strict)
        if value.get("type", "object") != "object":
            raise RequestError("a tool's parameters must be of type 'object'.", f"{param}.type")
        return schema


def read_demands(request: PromptRequest) -> Demands | None:
    """None if the reply is free."""
    if request.guided_json or request.guided_regex or request.guided_choice or request.guided_grammar:
        kind = next(it for it in _KINDS if getattr(request, f"guided_{it}", None))
        raise RequestError(
            f"this older field is not supported. Send it as structured_outputs.{kind}.", f"guided_{kind}"
        )
    reader = _Reader() if request.response_format or request.structured_outputs else None
    answer, native = _answer(request, reader) if reader else (None, None)
    if not isinstance(request, ChatFields) or not (request.tools or request.tool_choice):
        return Demands(answer=answer, native=native, notes=tuple(reader.notes)) if reader and native else None
    parallel = request.parallel_tool_calls is not False
    functions = [tool["function"] for tool in request.tools or ()]
    is_strict = True in [function.get("strict") for function in functions]
    if request.tool_choice in (None, "auto") and parallel and not is_strict and not native:
        return None
    choice, reader = tool_choice(request), reader or _Reader()
    is_forced = choice.mode in ("required", "named")
    if choice.mode != "none" and native and "structural_tag" in native:
        raise RequestError("a structural tag cannot be joined with calls. Set tool_choice to 'none'.", "tool_choice")
    tools = {}
    for index, function in enumerate(functions):
        if function["name"] in tools:
            raise RequestError("two tools have this name. Rename one.", f"tools[{index}].function.name")
        if function["name"] in choice.schemas:
            is_strict = function.get("strict") is True
            parameters = (function.get("parameters") or _NO_PARAMETERS) if is_forced or is_strict else {}
            reader.weigh(function["name"], f"tools[{index}].function.name")
            tools[function["name"]] = reader.parameters(parameters, f"tools[{index}].function.parameters", is_strict)
    if is_forced and native:
        reader.notes.append("response_format: it has no effect, since the reply must be a call.")
    if not tools and not native:
        return None
    return Demands(tools, choice.mode, parallel and choice.mode != "named", answer, native, tuple(reader.notes))


def _answer(request: PromptRequest, reader: _Reader) -> tuple[Node | None, JsonObject | None]:
    wanted = request.response_format or {"type": "text"}
    options = request.structured_outputs or {}
    reader.weigh(wanted, "response_format")
    reader.weigh(options, "structured_outputs")
    given = {key: options[key] for key in _KINDS if options.get(key) not in (None, False)}
    modifiers = {key: options[key] for key in _MODIFIERS if options.get(key)}
    if len(given) + (wanted.get("type") != "text") > 1:
        raise RequestError("give one constraint only, here or in response_format.", "structured_outputs")
    param = f"structured_outputs.{next(iter(given), '')}"
    is_strict = False
    match wanted:
        case {"type": "json_object", "schema": schema} if schema is not None:  # llama.cpp's form
            given, param = {"json": schema}, "response_format.schema"
        case {"type": "json_object"}:
            given = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema} as described} if schema is not None:
            given, param, is_strict = {"json": schema}, "response_format.json_schema.schema", described.get("strict")
        case {"type": "json_schema"}:
            raise RequestError("this field is required.", "response_format.json_schema.schema")
        case {"type": "structural_tag"}:
            given, param = {"structural_tag": msgspec.json.encode(wanted).decode()}, "response_format"
        case _ if wanted.get("type") != "text":
            raise RequestError("it must be 'text', 'json_object' or 'json_schema'.", "response_format.type")
    if not given:
        if any(value for key, value in options.items() if not key.startswith("_")):
            raise RequestError(f"it must have one of {', '.join(_KINDS)}.", "structured_outputs")
        return None, None
    reader.notes += [f"structured_outputs.{it}: at most passed on, for the engine to apply." for it in modifiers]
    ((kind, value),) = given.items()
    if kind == "json":
        schema = reader.schema(_decoded(value, param) if isinstance(value, str) else value, param, bool(is_strict))
        return Json(schema.standalone(schema.root)), {"json": schema.plain(), **modifiers}
    return _other_answer(kind, value, param), given | modifiers


def _other_answer(kind: str, value: Any, param: str) -> Node | None:
    match kind, value:
        case "json_object", True:
            return Json({"type": "object"})
        case "regex", str() if value and is_regex(value):
            return Regex(value)
        case "choice", [_, *_] if len(value) > MAX_PARTS:
            raise RequestError(f"it may have {MAX_PARTS:,} options.", param)
        case "choice", [_, *_] if all(isinstance(option, str) for option in value):
            return one_of(*value)
        case "grammar", str() if ":" in value:
            return Foreign(value)
        case "structural_tag", str() if isinstance(_decoded(value, param), dict):
            return None
    expected = {"json_object": "true", "regex": "a regular expression", "choice": "a list of strings"}
    raise RequestError(f"it must be {expected.get(kind, 'a valid ' + kind.replace('_', ' '))}.", param)


def _decoded(text: str, param: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        raise RequestError("it is not valid JSON.", param) from None
