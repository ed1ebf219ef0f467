"""Finds the chat request in a row: OpenAI messages, a line of an OpenAI batch file, or ShareGPT."""

import re
from typing import Any, NamedTuple

import msgspec

from foreword.errors import RequestError
from foreword.protocol.requests import JsonObject

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "body")
# Only what shapes a prompt: a dataset's own `seed`, `n` or `priority` is not a request's.
REQUEST_COLUMNS = tuple(
    "tools functions documents chat_template_kwargs reasoning_effort add_generation_prompt continue_final_message "
    "add_special_tokens truncate_prompt_tokens truncation_side mm_processor_kwargs media_io_kwargs".split()
)
_MAYBE_JSON_TEXT = ("tools", "functions", "documents", "chat_template_kwargs")
_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
}


class Place(NamedTuple):
    """Where in a row the messages are, and whether the column `system` was put before them."""

    path: str
    has_system: bool = False

    def in_row(self, report: str) -> str:
        """An error or a note about the request, with the field as the row has it."""
        if not (field := re.match(r"messages(?:\[(\d+)\])?", report)):
            return report
        index = int(field[1]) - self.has_system if field[1] else None
        path = self.path if index is None else "system" if index < 0 else f"{self.path}[{index}]"
        return path + report[field.end() :]


def columns_read(column: str | None) -> set[str]:
    return {*([column] if column else CONVERSATION_COLUMNS), *REQUEST_COLUMNS, "system", "url"}


def read_request(row: JsonObject, column: str | None) -> tuple[JsonObject, Place]:
    names = [column] if column else CONVERSATION_COLUMNS
    name = next((it for it in names if row.get(it) is not None), None)
    if name is None:
        raise RequestError(f"The row has no {' or '.join(names)}. Name the conversation's column with --column.")
    found = _decoded(row[name], name)
    if type(found) is dict and name != "messages":
        if not str(row.get("url") or "/chat/completions").endswith("/chat/completions") and name == "body":
            raise RequestError("only requests to /v1/chat/completions are conversations.", "url")
        return dict(found), Place(f"{name}.messages")
    if type(found) is not list or not found:
        raise RequestError("it must be an array of at least one message.", name)
    request = {key: row[key] for key in REQUEST_COLUMNS if row.get(key) is not None}
    for key in _MAYBE_JSON_TEXT:
        if key in request:
            request[key] = _decoded(request[key], key) or None
    if type(tools := request.get("tools")) is list:
        request["tools"] = [_tool(it) for it in tools]
    if type(found[0]) is dict and "from" in found[0] and found[0].get("role") is None:
        found = _from_sharegpt(found, name)
    request["messages"] = _with_system(found, row.get("system"))
    if type(found[-1]) is dict and found[-1].get("role") == "assistant":
        request.setdefault("add_generation_prompt", False)
    return request, Place(name, len(request["messages"]) > len(found))


def _decoded(value: Any, param: str) -> Any:
    """Datasets often hold JSON as text, since Parquet has no place for objects whose keys vary."""
    if type(value) is not str:
        return value
    try:
        return msgspec.json.decode(value) if value.strip() else None
    except msgspec.DecodeError:
        raise RequestError("it is text that is not JSON. Store the value itself, or its JSON.", param) from None


def _tool(tool: Any) -> Any:
    is_bare = type(tool) is dict and "name" in tool and "function" not in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _with_system(messages: list[Any], system: Any) -> list[Any]:
    if not system:
        return messages
    if type(system) is not str:
        raise RequestError("it must be the text of a system message. If it is something else, rename it.", "system")
    first = {"role": "system", "content": system}
    if type(messages[0]) is not dict or messages[0].get("role") != "system":
        return [first, *messages]
    if messages[0].get("content") != system:
        raise RequestError("the conversation begins with another system message. Remove one of them.", "system")
    return messages


def _from_sharegpt(turns: list[Any], column: str) -> list[JsonObject]:
    messages = []
    unanswered: list[str] = []
    for index, turn in enumerate(turns):
        if type(turn) is not dict or "value" not in turn:
            raise RequestError('a turn is {"from": "human", "value": "..."}.', f"{column}[{index}]")
        speaker = str(turn.get("from")).lower()
        if speaker not in _SPEAKERS:
            raise RequestError(f"it must be one of {', '.join(_SPEAKERS)}.", f"{column}[{index}].from")
        message = {"role": _SPEAKERS[speaker], "content": turn["value"]}
        # Where forms were mixed in one table, each turn has the other's keys as nulls.
        message |= {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
        if speaker == "function_call":
            calls = _calls(turn["value"], index, f"{column}[{index}].value")
            message |= {"content": None, "tool_calls": calls}
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages


def _calls(value: Any, turn: int, param: str) -> list[JsonObject]:
    found = _decoded(value, param)
    calls = found if type(found) is list and found else [found]
    if not all(type(call) is dict and type(call.get("name")) is str for call in calls):
        raise RequestError('a call is {"name": "...", "arguments": {...}}.', param)
    return [{"id": f"call_{turn}_{at}", "type": "function", "function": call} for at, call in enumerate(calls)]
