"""Reads the `response_template` that some checkpoints ship for transformers' `ResponseParser`."""

import re
from typing import Any

from foreword.formats.syntax import CallSyntax, ReplyFormat, Thinking

_REGEX_PIECE = re.compile(
    r"\(\?P<(\w+)>(?:\[[^\]]*\]|\\.|[^()])*\)|\\s[*+?]|\\n|\\(\W)|([^\\\[\]()*+?|^$.{}])|(.)", re.S
)
_OBJECT_HEAD = '{"name": "{name}", "arguments": '


def _from_regex(pattern: str) -> str:
    """Literal text, white space and named groups. Anything else has no equal in a format, and raises ValueError."""

    def piece(match: re.Match[str]) -> str:
        group, escaped, character, other = match.groups()
        if other:
            raise ValueError(pattern)
        if group:
            return f"{{{group}}}" if group in ("name", "id", "key", "value") else "{any}"
        return escaped or character or "\n"

    return _REGEX_PIECE.sub(piece, pattern)


def _anchor(field: dict[str, Any], side: str) -> str:
    if pattern := field.get(f"{side}_pattern"):
        return _from_regex(pattern).strip("\n")
    text = field.get(side, "")
    return str(text[0] if isinstance(text, list) else text)


def _calls(field: dict[str, Any]) -> CallSyntax:
    head, tail = _anchor(field, "open"), _anchor(field, "close")
    options = field.get("content_args") or {}
    match field.get("content"):
        case "json" if options.get("string_delims"):
            return CallSyntax(head, tail, "quoted", quote=str(options["string_delims"][0][0]))
        case "json" if "{name}" in head:
            return CallSyntax(head, tail)
        case "json" if field.get("transform_each"):
            return CallSyntax(_OBJECT_HEAD, "}", opener=head + "[", separator=", ", closer="]" + tail)
        case "json":
            return CallSyntax(head + _OBJECT_HEAD, "}" + tail)
        case "xml-inline":
            return CallSyntax(head, tail, "tagged", parameter=_from_regex(options["tag_pattern"]))
        case "python-call-list":
            return CallSyntax("{name}", "", "keywords", opener=head + "[", separator=", ", closer="]" + tail)
    raise ValueError(field)


def from_response_template(template: Any) -> ReplyFormat | None:
    """None if there is none, or it needs more of regular expressions than a format can hold."""
    try:
        fields = template["fields"]
        thought = next((fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields), None)
        thinking = thought and Thinking(_anchor(thought, "open").strip(), _anchor(thought, "close").strip())
        calls = (_calls(fields["tool_calls"]),) if "tool_calls" in fields else ()
    except (TypeError, LookupError, ValueError, AttributeError):
        return None
    is_whole = all("{name}" in it.head and (it.body != "tagged" or "{value}" in it.parameter) for it in calls)
    thinking = thinking if thinking and thinking.opener and thinking.closer else None
    return ReplyFormat("response_template", calls, thinking) if is_whole else None
