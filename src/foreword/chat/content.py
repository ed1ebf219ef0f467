"""Checks a message's list of content parts, and converts it as far as the template needs."""

import io
from collections.abc import Callable
from typing import Any

from foreword.chat.traits import ContentForms
from foreword.errors import RequestError
from foreword.media import SentMedia
from foreword.media.fetch import data_url_bytes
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
        elif kind == "file":
            part = text_part(_inlined_file(part.get("file"), f"{param}[{position}].file"))
        parts.append(part)
    return parts


def fit_text_parts(parts: list[JsonObject], forms: ContentForms) -> str | list[JsonObject]:
    if forms.many_parts or (forms.one_part and len(parts) == 1):
        return parts
    text = TEXT_SEPARATOR.join([part["text"] for part in parts])
    return text if forms.string else [text_part(text)]


def unwrapped(messages: list[JsonObject]) -> list[JsonObject]:
    """With the text itself wherever the content is a list, which must be of one text part."""
    return [it if type(it["content"]) is str else {**it, "content": it["content"][0]["text"]} for it in messages]


def sent_media(part: JsonObject, param: str) -> SentMedia:
    kind = MEDIA_KINDS[part["type"]]
    # A part keeps its key when its type is respelled for the template.
    source = next((part[key] for key in (part["type"], f"{kind}_url", f"input_{kind}") if key in part), part)
    if isinstance(source, dict):
        data = source.get("data")
        source = _as_data_url(data) if isinstance(data, str) and data else source.get("url")
    uuid, hint = part.get("uuid"), part.get("modalities")
    if not isinstance(uuid, str | None) or not isinstance(hint, str | None):
        raise RequestError("uuid and modalities must be strings.", param)
    if not (isinstance(source, str) and source) and not uuid:
        raise RequestError(f"the part holds no {kind}. Give its URL or data.", param)
    return SentMedia(kind, source if isinstance(source, str) and source else None, param, uuid, hint)


def _as_data_url(data: str) -> str:
    return data if data.startswith("data:") else f"data:;base64,{data}"


def _inlined_file(file: Any, param: str) -> str:
    data = file.get("file_data") if isinstance(file, dict) else None
    if not isinstance(data, str):
        raise RequestError("send the file itself, in file_data. There is no store of files here.", param)
    content = data_url_bytes(_as_data_url(data), param)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeError:
        text = "\0"
    if "\0" in text or text.startswith("%PDF-"):
        raise RequestError("only UTF-8 text files are supported. Send its text, or its pages as images.", param)
    name = " ".join(str(file.get("filename") or "file").split())
    return f"[File: {name}]\n{text}\n[End of file]"
