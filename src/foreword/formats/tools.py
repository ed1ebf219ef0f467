"""Which tools a request lets the model call, and whether it must."""

from dataclasses import dataclass
from typing import Any, Literal

from foreword.errors import RequestError
from foreword.protocol.requests import ChatFields


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required", "named"]
    schemas: dict[str, Any]
    """The parameters of each tool that may be called, by name."""


def _name(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def tool_choice(request: ChatFields) -> ToolChoice:
    choice = request.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not request.tools):
        return ToolChoice("none", {})
    if not request.tools:
        raise RequestError("it needs tools to choose from. Send them, or remove it.", "tool_choice")
    schemas = {name: tool["function"].get("parameters") for tool in request.tools if (name := _name(tool))}
    if isinstance(choice, str):
        return ToolChoice(choice, schemas)
    allowed = choice.get("allowed_tools", choice)
    mode: Any = "named"
    if choice.get("type") == "allowed_tools" and isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
        mode, names = allowed.get("mode", "auto"), [_name(tool) for tool in allowed["tools"]]
        if mode not in ("auto", "required") or not names:
            raise RequestError("it needs a mode of 'auto' or 'required', and a tool.", "tool_choice.allowed_tools")
    else:
        names = [_name(choice)]
    for name in names:
        if name is None:
            raise RequestError('name a tool as {"type": "function", "function": {"name": ...}}.', "tool_choice")
        if name not in schemas:
            raise RequestError(f"{name[:200]!r} is not among the tools. Name one that is.", "tool_choice")
    chosen = set(names)
    return ToolChoice(mode, {name: schema for name, schema in schemas.items() if name in chosen})
