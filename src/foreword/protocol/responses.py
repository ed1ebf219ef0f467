"""Responses, in vLLM's shapes, and their JSON form."""

from typing import Any, Literal

import msgspec
import numpy as np
import orjson
from msgspec import Struct

from foreword.protocol.requests import JsonObject, StreamOptions

GAP = msgspec.Raw(b"\0")
"""Marks a place in written JSON, which never holds this byte, for something to be put in later."""


class ParseContext(Struct, gc=False):
    """What a parser of the reply needs to know of the chat request."""

    tools: list[JsonObject] | None
    tool_choice: str | JsonObject
    parallel_tool_calls: bool
    include_reasoning: bool
    chat_template_kwargs: JsonObject
    history_tool_call_cnt: int


class GenerateRequest(Struct, kw_only=True, gc=False):
    """A request for vLLM's `/inference/v1/generate`."""

    request_id: str
    token_ids: list[int]
    token_offsets: list[tuple[int, int]] | None = None
    assistant_tokens_mask: list[int] | msgspec.UnsetType = msgspec.UNSET
    spans: list[JsonObject] | msgspec.UnsetType = msgspec.UNSET
    features: JsonObject | None = None
    content_parts: None = None
    decoder_token_ids: list[int] | msgspec.UnsetType = msgspec.UNSET
    """For an encoder-decoder model, whose `token_ids` are the encoder's."""
    prompt_embeds: str | msgspec.UnsetType = msgspec.UNSET
    """Base64 of an npy file."""
    sampling_params: JsonObject
    model: str | None
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: JsonObject | None = None
    return_token_ids: bool | None
    return_prompt_features: bool = False
    output_mode: Literal["tokens"] = "tokens"
    parse_context: ParseContext | None
    stream: bool
    stream_options: StreamOptions | None
    cache_salt: str | None
    priority: int
    kv_transfer_params: JsonObject | None
    ec_transfer_params: JsonObject | None


class TokenizeResponse(Struct, gc=False):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str | None] | None


class DetokenizeResponse(Struct):
    prompt: str


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "foreword"
    root: str
    parent: str | None
    max_model_len: int | None
    permission: list[JsonObject] = []


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class ErrorInfo(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(Struct):
    error: ErrorInfo


def _array_as_json(value: Any) -> msgspec.Raw:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"cannot write a {type(value).__name__} as JSON")
    # Several times faster than going through a list, so ids stay arrays in the fields above.
    return msgspec.Raw(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))


to_json = msgspec.json.Encoder(enc_hook=_array_as_json).encode
