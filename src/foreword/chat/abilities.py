"""What a template can and cannot do, found by trying it as a client would."""

from typing import Any

from foreword.chat import probes
from foreword.chat.probes import LATER, REPLY, SYSTEM, TOOL, USER, message
from foreword.chat.renderer import Renderer
from foreword.chat.templates import ChatTemplates
from foreword.errors import RequestError
from foreword.protocol.requests import ChatRequest, JsonObject

_QUESTION = message("user", USER)
_CHAT = [_QUESTION, message("assistant", REPLY), message("user", LATER)]
_TWO_CALLS = [probes.call(id="first0001"), probes.call(id="second002")]
_REASONED = message("assistant", REPLY, reasoning_content=probes.REASONING)


def _with_media(kind: str) -> JsonObject:
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": "data:,"}}
    return {"messages": [message("user", [part, {"type": "text", "text": USER}])]}


# Each ability: a request, and the field that must not be left out of it.
_TRIALS: dict[str, tuple[JsonObject, str]] = {
    "chat": ({"messages": _CHAT}, "messages"),
    "system_message": ({"messages": [message("system", SYSTEM), _QUESTION]}, "messages"),
    "later_system_message": ({"messages": [*_CHAT[:2], message("system", SYSTEM), _CHAT[2]]}, "messages"),
    "developer_role": ({"messages": [message("developer", SYSTEM), _QUESTION]}, "messages"),
    "tool_definitions": ({"messages": [_QUESTION], "tools": [TOOL]}, "tools"),
    "tool_calls": ({"messages": probes.tool_exchange()}, "tools"),
    "parallel_tool_calls": ({"messages": [_QUESTION, message("assistant", None, tool_calls=_TWO_CALLS)]}, "tools"),
    "text_beside_calls": ({"messages": probes.tool_exchange(REPLY)}, "messages[1].content"),
    "reasoning": ({"messages": [_QUESTION, _REASONED], "add_generation_prompt": False}, "messages"),
    "earlier_reasoning": ({"messages": [_QUESTION, _REASONED, _CHAT[2]]}, "messages"),
    "documents": ({"messages": [_QUESTION], "documents": [{"title": "A title", "text": "A text"}]}, "documents"),
    "continue_final_message": ({"messages": _CHAT[:2], "continue_final_message": True}, "messages"),
    **{kind: (_with_media(kind), "messages") for kind in ("image", "audio", "video")},
}


def describe(templates: ChatTemplates, default: Renderer) -> dict[str, Any]:
    traits = default.prober.traits
    forms = {role: traits.forms[role] for role in ("system", "user", "assistant", "tool")}
    source = default.template.source
    return {
        "supports": {name: _works(templates, *trial) for name, trial in _TRIALS.items()},
        "content_forms": {
            role: [name for name, taken in (("string", form.string), ("parts", form.many_parts)) if taken]
            or ["one part"]
            for role, form in forms.items()
        },
        "tool_arguments": traits.arguments,
        "options": sorted(source.free_variables - default.reserved),
        "content_markers": sorted(default.markers),
    }


def _works(templates: ChatTemplates, fields: JsonObject, kept: str) -> bool:
    request = ChatRequest(**fields)
    if any("tool_calls" in message for message in request.messages) and _works(templates, *_TRIALS["tool_definitions"]):
        request.tools = [TOOL]
    try:
        renderer = templates.choose(request)
        notes = renderer.notes(renderer.render(request, request.messages))
    except RequestError:
        return False
    return not any(note.startswith(kept) or ": lost" in note for note in notes)
