"""Every request recorded from vLLM, replayed against our server. `docs/compatibility.md` lists the differences."""

import base64
import json
import re

import msgspec
import pytest

from tests.grammars import xgrammar_accepts
from tests.serving import serving
from tests.wide import corpus

pytestmark = corpus.needs_corpus
WIRE = corpus.ROOT / "wire"
MODELS = {"vllm-py": "smollm2", "vllm-py-vlm": "smolvlm"}
NOT_PAIRS = {"openapi", "render_fingerprint.response", "kwargs_data_decoded"}
PAIRS = {
    path.stem: json.loads(path.read_text()) | {"model": model}
    for folder, model in MODELS.items()
    for path in sorted((WIRE / folder).iterdir() if corpus.IS_SET else ())
    if path.stem not in NOT_PAIRS
}
# These need `--permissive`, and are refused or guarded without it.
PERMISSIVE = re.compile(r"chat_special_in_content|chat_tool.*|tokenize_chat_tools")
OUR_STATUS = {
    **dict.fromkeys(["detokenize_oov", "err_cmpl_oov", "err_role", "err_schema", "derender_stream_1"], 400),
    **dict.fromkeys(["messages_render", "responses_render"], 404),
    "image_nosplit": 200,
}
TESTED_APART = {"derender_stream_0", "err_extra_placeholder"}
# The values that may differ, in any response.
OWN = re.compile(
    r".*\.(created|owned_by|root|permission|version|tool_calls\.\d+\.id|structural_tag|(mm_hashes|kwargs_data)\.image\.\d+)"
    r"|\.error\.message"
    r"|\.(tokenizer_class|errors|truncation_side|\w+_special_tokens|name_or_path|is_local|local_files_only|backend)"
)


@pytest.fixture(scope="module")
def replay():
    def server(model, *flags):
        return serving(corpus.CORPUS / "models" / model, "--served-model-name", "m", "--call-format", "hermes", *flags)

    def replay(name, **changes):
        pair = PAIRS[name]
        client = vision if pair["model"] == "smolvlm" else permissive if PERMISSIVE.fullmatch(name) else text
        if isinstance(body := pair["request"], dict):
            # A long text was cut in the record. It repeated its start.
            whole = re.sub(
                r'"(a b )+\.\.\.<(\d+) chars>"', lambda it: f'"{"a b " * (int(it[2]) // 4)}"', json.dumps(body)
            )
            body = json.dumps(json.loads(whole) | changes)
        return client.request(pair["method"], pair["path"], content=body)

    with server("smollm2") as text, server("smollm2", "--permissive") as permissive, server("smolvlm") as vision:
        yield replay


def differences(ours, theirs, path=""):
    if OWN.fullmatch(path) and ours is not None and theirs is not None:
        return
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours.keys() | theirs.keys():
            if key in ours and key in theirs:
                yield from differences(ours[key], theirs[key], f"{path}.{key}")
            elif (ours.get(key) or theirs.get(key)) and not OWN.fullmatch(f"{path}.{key}"):
                yield f"{path}.{key}"  # only a null or false may be left out
    elif isinstance(ours, list) and isinstance(theirs, list):
        if cut := re.fullmatch(r"\.\.\.<(\d+) items>", str(theirs[-1]) if theirs else ""):
            theirs = theirs[:-1] + ours[len(theirs) - 1 :]
            yield from [path] * (len(ours) != int(cut[1]))
        yield from [path] * (len(ours) != len(theirs))
        for index, pair in enumerate(zip(ours, theirs, strict=False)):
            yield from differences(*pair, f"{path}.{index}")
    elif path.endswith("request_id"):
        yield from [path] * (ours.partition("-")[0] != theirs.partition("-")[0])
    elif ours != theirs and (ours, theirs) != ("BadRequestError", "Bad Request"):
        yield path


@pytest.mark.parametrize("name", sorted(PAIRS.keys() - OUR_STATUS.keys() - TESTED_APART))
def test_same_response(replay, name):
    response, pair = replay(name), PAIRS[name]
    assert response.status_code == pair["status"]
    found = set(differences(response.json(), pair["response"]))
    # vLLM often names no field. Our structural tags hold from the first token.
    assert found <= {".error.param", *[".reasoning_ended"] * ("structural_tag" in response.text)}


@pytest.mark.parametrize("name", OUR_STATUS)
def test_a_status_that_differs_on_purpose(replay, name):
    assert replay(name).status_code == OUR_STATUS[name] != PAIRS[name]["status"]


@pytest.mark.parametrize("name", ["chat_tools_auto_strict", "chat_tools_named", "chat_tools_required"])
def test_structural_tags_judge_replies_alike(replay, name):
    responses = replay(name).json(), PAIRS[name]["response"]
    ours, theirs = (it["sampling_params"]["structured_outputs"]["structural_tag"] for it in responses)
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    assert xgrammar_accepts(ours, call)
    for text in (call, "Sunny.", call.replace("get_weather", "other")):
        assert xgrammar_accepts(ours, text) == xgrammar_accepts(theirs, text)


def test_a_derendered_stream_adds_up_to_the_same_call(replay):
    def gathered(responses):
        choices = [it["chunk"]["choices"][0] for it in responses]
        pieces = [call["function"] for it in choices for call in it["delta"].get("tool_calls") or ()]
        call = ["".join(piece.get(key) or "" for piece in pieces) for key in ("name", "arguments")]
        return call, [(it["delta"].get("role"), it["delta"].get("content"), it["finish_reason"]) for it in choices]

    first = replay("derender_stream_0").json()
    second = replay("derender_stream_1", stream_state=first["stream_state"]).json()
    assert gathered([first, second]) == gathered(PAIRS[f"derender_stream_{it}"]["response"] for it in (0, 1))


def test_a_placeholder_in_a_message_stays_text(replay):
    ours, theirs = replay("err_extra_placeholder").json(), PAIRS["err_extra_placeholder"]["response"]
    assert ours["features"]["mm_placeholders"] == theirs["features"]["mm_placeholders"]
    placeholder = theirs["token_ids"][ours["features"]["mm_placeholders"]["image"][0]["offset"] + 2]
    assert ours["token_ids"].count(placeholder) == theirs["token_ids"].count(placeholder) - 1


def test_tensors_are_laid_out_as_vllm_does(replay):
    data = replay("image_two").json()["features"]["kwargs_data"]["image"][1]
    ours = msgspec.msgpack.decode(base64.b64decode(data))
    theirs = json.loads((WIRE / "vllm-py-vlm/kwargs_data_decoded.json").read_text())
    assert {name: (it["data"][1], it["field"]) for name, it in ours.items()} == {
        name: (it["data"][1], it["field"]) for name, it in theirs.items()
    }
    assert ours["pixel_values"]["data"][0] == theirs["pixel_values"]["data"][0]
