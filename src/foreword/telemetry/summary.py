"""Describes a request for its start event. Without content, every value is a number or a word of our own."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from foreword.chat.content import MEDIA_KINDS
from foreword.frontend import Frontend
from foreword.inputs.prompt import Prompt
from foreword.protocol.requests import ROLES, ChatRequest, JsonObject
from foreword.telemetry.content import PREVIEW_LENGTH, marked_document_end, preview, shown_address

_FILE_PARTS = ("file", "input_file", "document")
_KINDS = {
    **{part: "video_frame" if kind == "video" else kind for part, kind in MEDIA_KINDS.items()},
    **dict.fromkeys([*_FILE_PARTS, "text_file"], "text_file"),
    "video_frame": "video_frame",
}


def architecture(front: Frontend) -> str | None:
    match front.config:
        case {"architectures": [str(name), *_]} | {"model_type": str(name)}:
            return name
    return None


def describe_chat(request: ChatRequest, shows_content: bool) -> JsonObject:
    messages = [_message(message, shows_content) for message in request.messages]
    last_user = next((it for it in reversed(messages) if it["role"] == "user"), None)
    return {
        "thinking": _thinking(request),
        "tool_count": len(request.tools or ()),
        "messages_by_role": dict(Counter([it["role"] for it in messages])),
        "attachments_by_kind": dict(Counter([upload["kind"] for it in messages for upload in it["attachments"]])),
        "uploads": last_user["attachments"] if last_user else [],
        "messages": messages,
    }


def describe_prompts(prompts: Sequence[Prompt], shows_content: bool) -> JsonObject:
    """The fields of a chat, with each prompt as a message."""
    prompts = [prompt.encoder or prompt for prompt in prompts]
    messages = [
        {**_message({"content": prompt.text}, shows_content), "role": "prompt", "attachments": _media(prompt)}
        for prompt in prompts
    ]
    uploads = [upload for prompt in prompts for upload in _media(prompt)]
    return {
        "thinking": None,
        "tool_count": 0,
        "messages_by_role": {"prompt": len(messages)},
        "attachments_by_kind": dict(Counter([upload["kind"] for upload in uploads])),
        "uploads": uploads,
        "messages": messages,
    }


def _media(prompt: Prompt) -> list[JsonObject]:
    return [{"kind": _KINDS.get(item.modality, "other")} for item in prompt.media]


def _thinking(request: ChatRequest) -> bool | None:
    """None if the request leaves it to the model."""
    variables = request.chat_template_kwargs or {}
    switch = variables.get("enable_thinking", variables.get("thinking"))
    if type(switch) is bool:
        return switch
    return None if request.reasoning_effort is None else request.reasoning_effort != "none"


def _message(message: JsonObject, shows_content: bool) -> JsonObject:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    attachments: list[JsonObject] = []
    file_length = before_file = 0
    if type(content) is list:
        texts: list[str] = []
        for part in content:
            if _kind(part):
                attachments += _attachments(part, shows_content)
                if part["type"] in _FILE_PARTS:
                    file_length += len(_field(part, "file_data", "data", "text", "content") or "")
                    before_file = sum(map(len, texts)) + len(texts)
            elif type(text := part.get("text") if type(part) is dict else part) is str:
                texts.append(text)
        content = "\n".join(texts)
    elif type(content) is not str:
        content = ""
    if type(listed := message.get("attachments")) is list:
        attachments += [upload for it in listed if _kind(it) for upload in _attachments(it, shows_content)]
    described = {
        "role": role if type(role) is str and role in ROLES else "other",
        "length": len(content),
        "attachments": attachments,
        "tool_calls": len(calls) if type(calls) is list else 0,
    }
    if shows_content:
        has_file = any(upload["kind"] == "text_file" for upload in attachments)
        end = marked_document_end(content) or (len(content) if has_file and len(content) > PREVIEW_LENGTH else 0)
        end = min(max(end, before_file), len(content))
        described["content"] = preview(content[end:].lstrip() if end else content)
        if end or file_length:
            described |= {"document_omitted": True, "document_length": end + file_length}
    return described


def _kind(part: Any) -> str | None:
    name = part.get("type") if type(part) is dict else None
    return _KINDS.get(name) if type(name) is str else None


def _attachments(part: JsonObject, shows_content: bool) -> list[JsonObject]:
    upload = {"kind": _kind(part)}
    if shows_content:
        # A file part's own value may be the document, which is no address.
        address = _field(part, "url", "path", "file_url", *([] if upload["kind"] == "text_file" else [part["type"]]))
        name = _field(part, "filename", "name")
        upload |= {"name": name and preview(name)["text"], "path": address and shown_address(address)}
    frames = part.get("video")
    return [upload] * (len(frames) if type(frames) is list else 1)


def _field(part: JsonObject, *keys: str) -> str | None:
    """Clients put a part's fields beside its type, or in an object under it."""
    holders = [it for it in (part.get(part["type"]), part.get("source"), part) if type(it) is dict]
    return next((it[key] for it in holders for key in keys if type(it.get(key)) is str), None)
