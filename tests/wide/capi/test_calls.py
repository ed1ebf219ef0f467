"""Each function of the library, called from a process that already runs Python."""

import ctypes
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreword import Frontend
from tests.models import TOOLS_TEMPLATE, WEATHER, image_part, noise, oracle, oracle_ids, reference_text, user

pytestmark = pytest.mark.wide
GARBAGE = 0xBAD


def body(content="hi", **fields):
    return json.dumps({"messages": [user(content)], **fields}).encode()


def array(ids):
    return (c_uint32 * len(ids))(*ids), c_size_t(len(ids))


class Failure(Exception):
    """Its text is the status and the message."""


def invoke(function, inputs, kinds, omitted=None):
    """The outputs, which start as garbage. A failure must clear them."""
    outputs = [kind(GARBAGE) for kind in kinds]
    error = c_char_p(GARBAGE)
    status = function(*inputs, *(None if at == omitted else byref(it) for at, it in enumerate(outputs)), byref(error))
    if status:
        assert not any(output for at, output in enumerate(outputs) if at != omitted)
        raise Failure(f"{status} {error.value.decode()}")
    assert not error
    return outputs


def listed(ids, length):
    return ctypes.cast(ids, POINTER(c_uint32))[: length.value]


class Library:
    def __init__(self, c, folder):
        self.c = c
        self.handle = self.create(folder)

    def create(self, folder, options=None):
        return invoke(self.c.foreword_tokenizer_create, [bytes(folder), options], [c_void_p])[0]

    def preprocess(self, request, model=..., omitted=None):
        function = "foreword_preprocess_chat_request" + ("" if isinstance(model, bytes) else "_with_tokenizer")
        inputs, kinds = (
            [request, self.handle if model is ... else model],
            [c_char_p, c_void_p, c_size_t, c_char_p, c_int32],
        )
        text, ids, length, constraint, count = invoke(self.c[function], inputs, kinds, omitted)
        assert count.value == length.value
        return text.value.decode(), listed(ids, length), None if omitted == 3 else constraint.value

    def text(self, name, *inputs):
        return invoke(self.c[f"foreword_{name}"], inputs, [c_char_p])[0].value.decode()

    def encode(self, text, add_special_tokens=0):
        return listed(
            *invoke(self.c.foreword_tokenizer_encode, [self.handle, text, add_special_tokens], [c_void_p, c_size_t])
        )

    def decode(self, ids, skip_special_tokens=0):
        return self.text("tokenizer_decode", self.handle, *array(ids), skip_special_tokens)

    def reply(self, request, handle=None):
        return invoke(self.c.foreword_reply_create, [request, handle or self.handle], [c_void_p])[0]

    def feed(self, reply, ids):
        return json.loads(self.text("reply_feed", reply, *array(ids)))


@pytest.fixture(scope="module")
def library(built, folder):
    return Library(ctypes.CDLL(str(built / "libforeword.so")), folder)


def test_prompt_and_constraint(library):
    text = reference_text(TOOLS_TEMPLATE, [user("hi")], tools=[WEATHER])
    assert library.preprocess(body(tools=[WEATHER])) == (text, oracle_ids(text), None)
    forced = body(tools=[WEATHER], tool_choice="required")
    kind, value = json.loads(library.preprocess(forced)[2])
    assert (kind, json.loads(value)["type"]) == ("structural_tag", "structural_tag")
    assert library.preprocess(forced, omitted=3) == (text, oracle_ids(text), None)


def test_the_call_by_path_keeps_the_model(library, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    first = library.preprocess(body(), bytes(copy))
    shutil.rmtree(copy)
    assert library.preprocess(body(), bytes(copy)) == first == library.preprocess(body())


@pytest.mark.parametrize("omitted", [0, 1, 2, 4])
def test_a_required_output_cannot_be_null(library, omitted):
    with pytest.raises(Failure, match=r"^1 \w+_out is NULL"):
        library.preprocess(body(), omitted=omitted)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda it, _: it.preprocess(None), "1 request_json is NULL"),
        (lambda it, _: it.preprocess(body(), None), "1 handle is NULL"),
        (lambda it, _: it.preprocess(b'{"unknown": "\xff"}'), "1 request_json is not valid UTF-8"),
        (lambda it, _: it.preprocess(body(), b"/\xff"), "1 tokenizer_path is not valid UTF-8"),
        (lambda it, _: it.preprocess(body(), it.reply(body())), "1 handle was freed, or is not of this kind"),
        (lambda it, _: it.text("tokenizer_decode", it.handle, None, c_size_t(1), 0), "1 token_ids is NULL"),
        (lambda it, _: it.text("reply_finish", it.reply(body()), None), "1 reason is NULL"),
        (lambda it, folder: it.preprocess(body(), bytes(folder / "absent")), "2 There is no folder"),
        (lambda it, folder: it.create(folder, b'{"colour": 1}'), "2 options_json: there is no option 'colour'"),
        (lambda it, _: it.decode([2**32 - 1]), "2 tokens"),
        (lambda it, _: it.feed(it.reply(body()), [10**6]), "2 token_ids: token id 1000000 is outside"),
        (lambda it, folder: it.create(folder, b"{"), "3 options_json"),
        (lambda it, _: it.preprocess(b"{"), "3 The request is not valid JSON"),
        (lambda it, _: it.preprocess(body(temperature=9)), "3 temperature"),
        (lambda it, folder: it.preprocess(body(), it.create(folder, b'{"max_model_len": 2}')), "3 messages"),
        (lambda it, _: it.preprocess(body("a\0b")), "3 The text holds a NUL"),
        (lambda it, _: it.decode(oracle_ids("é\0b")), "3 The text holds a NUL"),
    ],
)
def test_failures(library, folder, attempt, message):
    with pytest.raises(Failure, match=f"^{message}"):
        attempt(library, folder)


def test_a_template_error_reaches_the_caller_whole(library, folder):
    template = (
        "{% if messages[0].content == 'hi' %}{{ raise_exception('a\\x00b') }}{% endif %}{{ messages[0].content }}"
    )
    with pytest.raises(Failure, match=r"^3 .*a\\x00b"):
        library.preprocess(body(), library.create(folder, json.dumps({"chat_template": template}).encode()))


@pytest.mark.parametrize(("error", "status"), [(MemoryError, 4), (SystemExit, 99), (ValueError, 99)])
def test_no_exception_reaches_the_host(library, monkeypatch, capfd, error, status):
    def chat(*_, **__):
        raise error

    monkeypatch.setattr(Frontend, "chat", chat)
    with pytest.raises(Failure, match=f"^{status} "):
        library.preprocess(body())
    assert capfd.readouterr() == ("", "")


def test_an_interrupt_goes_on_to_the_hosts_python(library, monkeypatch):
    def chat(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Frontend, "chat", chat)
    with pytest.raises(KeyboardInterrupt):
        library.preprocess(body())


def test_render_has_sampling_and_takes_a_nul(library):
    render = json.loads(
        library.text("render_chat_request", body("a\0b", temperature=0.5, max_tokens=7), library.handle)
    )
    assert render["token_ids"] == oracle_ids(reference_text(TOOLS_TEMPLATE, [user("a\0b")]))
    assert render["sampling_params"].items() >= {"temperature": 0.5, "max_tokens": 7}.items()


def test_render_has_media(library, vision_folder):
    request = body([image_part(noise())])
    features = json.loads(library.text("render_chat_request", request, library.create(vision_folder)))["features"]
    assert features["mm_placeholders"]["image"][0]["length"] == 4
    assert features["kwargs_data"]["image"][0]


def test_special_tokens_are_added_and_skipped(library):
    ids = oracle().encode("a<think><|end|>").ids
    assert library.encode(b"a<think><|end|>", 1) == ids
    assert [library.decode(ids, skip) for skip in (0, 1)] == [oracle().decode(ids, skip) for skip in (False, True)]
    assert (library.encode(b""), library.text("tokenizer_decode", library.handle, None, c_size_t(0), 0)) == ([], "")


EDGES = "\x7f\x80\xff\u0100\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff"
padding = st.integers(0, 140).map("a".__mul__)


@given(st.lists(padding | st.tuples(st.sampled_from(EDGES), st.integers(1, 70)).map(lambda it: it[0] * it[1]), max_size=6).map("".join))  # fmt: skip
def test_any_text_crosses_both_ways(library, text):
    assert library.encode(text.encode()) == oracle_ids(text)
    assert library.decode(oracle_ids(text)) == text


def test_utf8_is_judged_as_python_judges_it(library):
    seconds = [b"", b"a", *(bytes([it]) for it in (0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0))]
    for lead in range(0x80, 0x100):
        for rest in (second + end for second in seconds for end in (b"", b"\x80", b"\x80\x80", b"\x80a")):
            data = b"a" * (lead - 0x80) + bytes([lead]) + rest
            if data.decode(errors="ignore").encode() == data:
                assert library.encode(data) == oracle_ids(data.decode())
            else:
                with pytest.raises(Failure, match=r"^1 text is not valid UTF-8"):
                    library.encode(data)


def test_a_reply_outlives_its_model(library, folder):
    handle = library.create(folder)
    reply = library.reply(body(tools=[WEATHER]), handle)
    library.c.foreword_tokenizer_free(handle)
    events = library.feed(
        reply, oracle_ids('<think>Hm.</think>a\0b<tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    )
    events += json.loads(library.text("reply_finish", reply, b"stop"))
    assert events == [
        {"type": "reasoning", "text": "Hm."},
        {"type": "text", "text": "a\0b"},
        {"type": "call_start", "index": 0, "id": events[2]["id"], "name": "weather"},
        {"type": "call_arguments", "index": 0, "text": "{}"},
        {"type": "call_end", "index": 0},
        {"type": "finish", "reason": "tool_calls", "stop_reason": None},
    ]
    for _ in range(2):
        library.c.foreword_reply_free(reply)
    with pytest.raises(Failure, match=r"^1 reply was freed"):
        library.feed(reply, [1])
    with pytest.raises(Failure, match=r"^1 handle was freed"):
        library.preprocess(body(), handle)


@pytest.mark.parametrize("stack", [0, 256 << 10])
def test_a_caller_may_hold_the_gil(built, folder, library, stack):
    holding = Library(ctypes.PyDLL(str(built / "libforeword.so")), folder)
    usual = threading.stack_size(stack)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(holding.preprocess, [body()] * 50, timeout=60))
    finally:
        threading.stack_size(usual)
    assert found == [library.preprocess(body())] * 50
