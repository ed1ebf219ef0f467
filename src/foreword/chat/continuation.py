"""`continue_final_message`: render with a tag after the last text, then cut at the tag, as transformers does."""

from foreword.errors import RequestError
from foreword.protocol.requests import JsonObject

# Some templates look for this very tag. Its last space shows whether the template trims.
TAG = "CONTINUE_FINAL_MESSAGE_TAG "


def tag_final_message(messages: list[JsonObject]) -> list[JsonObject]:
    content = messages[-1].get("content")
    if isinstance(content, list) and (texts := [index for index, part in enumerate(content) if "text" in part]):
        last = content[texts[-1]]
        content = content.copy()
        content[texts[-1]] = {**last, "text": f"{last['text']}{TAG}"}
    elif isinstance(content, str):
        content += TAG
    else:
        raise RequestError("the final message has no text to continue.", "continue_final_message")
    return [*messages[:-1], {**messages[-1], "content": content}]


def end_of_prefill(text: str) -> int:
    position = text.rfind(TAG.strip())
    if position < 0:
        raise RequestError("the chat template does not render the final message's text.", "continue_final_message")
    return position if text.startswith(TAG, position) else len(str.__str__(text)[:position].rstrip())
