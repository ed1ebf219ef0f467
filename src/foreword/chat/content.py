"""Checks a message's list of content parts, and converts it as far as the template needs."""

from collections.abc import Callable
from typing import Any

from foreword.chat.traits import ContentForms
from foreword.errors import RequestError
from foreword.protocol.requests import JsonObject

TEXT_SEPARATOR = "\n"
MEDIA_KINDS = {
    **dict.fromkeys(["image_url", "input_image", "image"], "image"),
    **dict.fromkeys(["audio_url", "input_audio", "audio"], "audio"),
    **dict.fromkeys(["video_url", "video"], "video"),
}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

Placer = Callable[[str, JsonObject], JsonObject | None]
"""Gives a part in the form that the template renders for a role, or None if it renders none."""


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def checked_parts(content: list[Any], param: str) -> list[JsonObject]:
    """Every kind of text part becomes a "text" part."""
    parts = []
    for position, part in enumerate(content):
        if type(part) is str:
            part = text_part(part)
        kind = part.get("type") if type(part) is dict else None
        if type(kind) is not str:
            raise RequestError('a part must be an object with a "type".', f"{param}[{position}]")
        if None in part.values():  # templates take a key such as "image_url" to say what a part is
            part = {key: value for key, value in part.items() if value is not None}
        if key := _TEXT_FIELDS.get(kind):
            if type(part.get(key)) is not str:
                raise RequestError("it must be a string.", f"{param}[{position}].{key}")
            if kind != "text":
                part = text_part(part[key])
        parts.append(part)
    return parts


def fit_text_parts(parts: list[JsonObject], forms: ContentForms) -> str | list[JsonObject]:
    if forms.many_parts or (forms.one_part and len(parts) == 1):
        return parts
    text = TEXT_SEPARATOR.join([part["text"] for part in parts])
    return text if forms.string else [text_part(text)]


def engine_part(part: JsonObject, param: str) -> JsonObject:
    """A media part as vLLM's `content_parts` takes it."""
    kind = MEDIA_KINDS[part["type"]]
    source = part.get(part["type"], part.get(f"{kind}_url", part))
    if isinstance(source, dict) and isinstance(source.get("data"), str):
        source = f"data:{kind}/{source.get('format', 'wav')};base64,{source['data']}"
    url = source.get("url") if isinstance(source, dict) else source
    uuid = part.get("uuid")
    if not isinstance(url, str) and part["type"] != kind and uuid is None:
        raise RequestError(f"the part holds no {kind}. Give its URL or data.", f"{param}.{part['type']}")
    return {"type": f"{kind}_url", "url": url if isinstance(url, str) else None, **({"uuid": uuid} if uuid else {})}
