"""Events, spans and metrics: what they say, and what they never say."""

import base64
import inspect
import json
import logging
import os
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from subprocess import Popen

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from prometheus_client.parser import text_string_to_metric_families

from foreword.protocol.requests import ChatRequest
from foreword.telemetry import Metrics, Scope, Telemetry
from foreword.telemetry.output import MAX_WAITING_BYTES, Output
from foreword.telemetry.summary import describe_chat
from tests.models import WEATHER, assistant, call, oracle_ids, result, system, text_parts, user
from tests.scripted import ScriptedEngine, plain_response, wait_until
from tests.serving import logged_events, metric, serving

CHAT = "/v1/chat/completions"
DATA = base64.b64encode(bytes(range(256)) * 4).decode()


@pytest.fixture
def generate(front, caplog):
    """Records one reply as an embedding engine would, and gives the events."""
    caplog.set_level(logging.INFO, "foreword.events")

    def generate(request, text="ok<|end|>", scope=None, **options):
        caplog.clear()
        prompt = front.chat(request) if "messages" in request else front.completion(request)[0]
        reply, ids = front.reply(prompt), oracle_ids(text)
        with Telemetry(**options).record(front, prompt, scope) as record:
            record.cached_tokens = len(prompt.token_ids) // 2
            record.add(len(ids), reply.feed(ids))
        return [json.loads(it.getMessage()) for it in caplog.records]

    return generate


def shown(*messages):
    return describe_chat(ChatRequest(messages=list(messages)), True)


def test_a_start_and_its_ending(generate):
    messages = [system("abc"), user("hi"), assistant(None, tool_calls=[call({})]), result("20C"), user("again")]
    request = {"messages": messages, "tools": [WEATHER], "max_tokens": 9, "temperature": 0.5, "seed": 3}
    scope = {"request_id": "r", "session_id": "s", "model": "m", "backend": "mine"}
    start, end = generate(request | {"chat_template_kwargs": {"enable_thinking": False}}, scope=Scope(**scope))
    assert all((scope | {"operation": "chat"}).items() <= event.items() for event in (start, end))
    assert (start["event"], start["max_tokens"], start["thinking"], start["tool_count"]) == ("chat.start", 9, False, 1)
    assert start["sampling"] == {"temperature": 0.5, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 3}
    assert start["messages_by_role"] == {"system": 1, "user": 2, "assistant": 1, "tool": 1}
    assert [(it["length"], it["tool_calls"]) for it in start["messages"]] == [(3, 0), (2, 0), (0, 1), (3, 0), (5, 0)]
    assert (end["event"], end["finish_reason"], end["tokens"]) == ("chat.complete", "stop", len(oracle_ids("ok")) + 1)
    assert end["kv_reused_percent"] == pytest.approx(50, abs=1)
    assert 0 < end["time_to_first_token_ms"] <= end["elapsed_ms"]
    assert end["tokens_per_second"] > 0


def test_an_unfinished_reply_is_a_warning(generate, caplog):
    events = generate({"prompt": "a"}, "no end")
    assert [it["event"] for it in events] == ["generate.start", "generate.cancelled"]
    assert caplog.records[1].levelname == "WARNING"


def test_a_failure_gives_its_type_only(front, caplog):
    with pytest.raises(KeyError), Telemetry().record(front, front.completion({"prompt": "a"})[0]):
        raise KeyError("canary")
    assert json.loads(caplog.messages[-1]).items() >= {"event": "generate.failed", "error": "KeyError"}.items()
    assert "canary" not in caplog.text


def test_nothing_is_gathered_when_logging_is_off(generate, caplog, monkeypatch):
    caplog.set_level(logging.CRITICAL, "foreword.events")
    for name in ("describe_chat", "emit", "preview"):
        monkeypatch.delattr(f"foreword.telemetry.record.{name}")
    assert generate({"messages": [user("hi")]}, content="full") == []


def test_a_line_is_readable_and_stays_one_line(generate, caplog):
    text = "東京 é\n\x1b[2J\x7f\x85\u2028\u202e %s"
    start, _ = generate({"messages": [user(text)]}, scope=Scope(session_id="a\r\n\ud800"), content="preview")
    assert (start["messages"][0]["content"]["text"], start["session_id"]) == (text, "a\r\n\ud800")
    assert "東京 é" in caplog.messages[0]
    assert caplog.messages[0].isprintable()


@pytest.mark.parametrize(("content", "length"), [("preview", 512), ("full", 600)])
def test_previews_are_cut_and_flagged(generate, content, length):
    text = "é " * 300
    start, end = generate({"messages": [user(text)]}, f"<think>hm</think>{text}<|end|>", content=content)
    assert start["messages"][0]["content"] == {"text": text[:512], "truncated": True, "chars_left_out": 88}
    (reply,) = end["replies"]
    assert reply["content"] == {"text": text[:length], "truncated": length < 600, "chars_left_out": 600 - length}
    assert reply["reasoning"] == {"text": "hm", "truncated": False, "chars_left_out": 0}


@pytest.mark.parametrize(
    ("message", "kept", "length"),
    [
        (user("[File: a]\nsecret\n[End of file]\nSum up."), "Sum up.", 30),
        (user("İ [ATTACHED FILE: a] x [end of file] [file: b] secret [END OF FILE] Go"), "Go", 67),
        (user("[File: a] x [End of file] [File: b] secret"), "", 42),
        (user("secret " * 100, attachments=[{"type": "text_file", "name": "a.txt"}]), "", 700),
        (user([{"type": "file", "file": {"file_data": DATA}}, *text_parts("Sum up.")]), "Sum up.", len(DATA)),
        (user("Only [End of file] here"), "Only [End of file] here", None),
        (user("Short", attachments=[{"type": "text_file"}]), "Short", None),
    ],
)
def test_a_document_is_replaced_by_its_length(message, kept, length):
    (described,) = shown(message)["messages"]
    assert (described["content"]["text"], described.get("document_length")) == (kept, length)
    assert described.get("document_omitted", False) == (length is not None)


@pytest.mark.parametrize("padding", [0, 490])
@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("data:image/png;base64,QUJDREVG", "QUJD"),
        (DATA, DATA[:8]),
        (base64.encodebytes(bytes(range(69))).decode(), "OTo7"),
        ("https://me:hunter2@host/a", "hunter"),
        ("Bearer abcdef123456", "abcdef"),
        ("sk-abcdefghijklmnopqrstuv", "abcdef"),
        ('{"api_key": "abcdef"}', "abcdef"),
        ("AWS_SECRET_ACCESS_KEY=abc/def+ghi", "abc"),
        (json.dumps(json.dumps({"privateKey": "abcdef"})), "abcdef"),
        ("password:   'correct horse'", "horse"),
    ],
)
def test_base64_and_credentials_are_never_shown(text, secret, padding):
    preview = shown(user(". " * (padding // 2) + text))["messages"][0]["content"]["text"]
    assert "[redacted]" in preview or padding
    assert secret not in preview


def test_uploads_are_the_last_user_turns_and_named_only_on_request():
    parts = [
        {"type": "image_url", "image_url": {"url": "https://me:pw@host/canary.png?signed=1"}},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{DATA}"}},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
        {"type": "file", "file": {"filename": "canary.txt", "file_data": DATA}},
    ]
    messages = [user(parts[:1]), user(parts), assistant("ok")]
    private = describe_chat(ChatRequest(messages=messages), False)
    assert private["uploads"] == [{"kind": kind} for kind in ("image", "video_frame", "audio", "text_file")]
    assert private["attachments_by_kind"] == {"image": 2, "video_frame": 1, "audio": 1, "text_file": 1}
    assert "canary" not in json.dumps(private)
    named = [(it["name"], it["path"]) for it in shown(*messages)["uploads"]]
    assert named == [(None, "https://[redacted]@host/canary.png"), (None, None), (None, None), ("canary.txt", None)]


def test_workers_add_up_and_a_dead_ones_totals_stay(tmp_path):
    one, other = Metrics(str(tmp_path)), Metrics(str(tmp_path))
    for metrics, seconds in ((one, 0.002), (other, 5)):
        metrics.stages.observe(('a "model"', "decode"), seconds)
    other.publish()
    del other
    samples = [it for family in text_string_to_metric_families(one.text().decode()) for it in family.samples]
    values = {it.labels.get("le", it.name): it.value for it in samples if it.labels.get("model") == 'a "model"'}
    assert [values[key] for key in ("0.001", "0.0025", "10.0", "foreword_stage_seconds_sum")] == [0, 1, 2, 5.002]


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_canary_reaches_no_log_span_or_metric(folder, tmp_path, collector):
    chat = {"messages": [user("canary", name="canary")], "tools": [WEATHER], "stop": "canary!", "user": "canary"}
    malformed = [
        {"messages": [{"role": "canary", "content": "canary"}]},
        {"messages": [user([{"type": "canary"}])]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "canary"}}])]},
        chat | {"model": "canary"},
        chat | {"temperature": "canary"},
        chat | {"tool_choice": {"type": "function", "function": {"name": "canary"}}},
        chat | {"structured_outputs": {"json": {"properties": {"canary": {"type": "canary"}}}}},
    ]
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = {"traceparent": f"00-{trace}-b7ad6b7169203331-01", "tracestate": "canary canary", "X-Session-Id": "s"}
    log, ids = tmp_path / "log", oracle_ids('<think>canary</think>canary<tool_call>{"name": canary}</tool_call><|end|>')
    options = ["--log-requests", "--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    with (
        ScriptedEngine() as engine,
        log.open("w") as file,
        serving(folder, "--engine", f"vllm={engine.url}", *options, stderr=file, stdout=file) as client,
    ):
        engine.play(ids, cached=4)
        assert "canary" in client.post(CHAT, json=chat, headers=headers).text
        passed_on = engine.headers[0]["traceparent"].split("-")
        for script in ({"ids": ids[:-1], "ending": "error"}, {"raw": plain_response(400, {"error": "canary"})}):
            engine.play(**script)
            assert (
                "The engine says: canary"
                in client.post("/v1/completions", json={"prompt": "canary", "stream": True}).text
            )
        for path in (CHAT, f"{CHAT}/render"):
            assert all(client.post(path, json=body).status_code in (400, 404) for body in malformed)
        assert client.post(CHAT, content='{"canary').status_code == 400
        assert client.get("/canary?model=canary").status_code == 404
        tokens = client.post("/tokenize", json={"prompt": "canary"}).json()["tokens"]
        client.post("/detokenize", json={"tokens": tokens})
        client.post(f"{CHAT}/render", json=chat)
        metrics = client.get("/metrics").text
        assert metric(client, "generations_total", outcome="failed") == 2
        assert metric(client, "cache_hits_total", cache="kv") == 4
        assert metric(client, "stage_seconds_count", stage="prepare") == 3
        assert metric(client, "tokens_total", kind="detokenize") == len(tokens)
    assert "canary" not in log.read_text() + metrics + b"".join(collector.bodies).decode("latin-1")
    names = {event["event"] for event in logged_events(log)}
    assert {"chat.complete", "generate.failed", "request.refused", "render.complete", "tokenize.complete"} < names

    exports = map(ExportTraceServiceRequest.FromString, collector.bodies)
    first, *failed = [span for it in exports for span in it.resource_spans[0].scope_spans[0].spans]
    attributes = {it.key: it.value for it in first.attributes}
    assert [first.trace_id.hex(), first.span_id.hex()] == passed_on[1:3] == [trace, passed_on[2]]
    assert attributes[gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS].int_value == len(ids)
    assert attributes[gen_ai.GEN_AI_USAGE_INPUT_TOKENS].int_value > 0
    assert {key for key in attributes if key.startswith("gen_ai.")} <= {
        it for it in vars(gen_ai).values() if isinstance(it, str)
    }
    assert [span.status.code for span in failed] == [2, 2]


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_log_that_nobody_reads_loses_lines_and_holds_up_nothing(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    output, lines = Output(writing), [f"{number:9999}\n" for number in range(MAX_WAITING_BYTES // 5000)]
    for line in lines:
        output.write(line)
    dropped = output.dropped
    assert 0 < dropped < len(lines)
    with open(reading) as pipe:
        numbers = [lines.index(pipe.readline()) for _ in lines[dropped:]]
    assert numbers == sorted(set(numbers))
    output.write("to a closed pipe\n")
    wait_until(lambda: output.dropped == dropped + 1)
    os.close(writing)


_WRITER = """
import runpy, sys
output = runpy.run_path(sys.argv[1])["STDERR"]
print(flush=True), sys.stdin.read()
for _ in range(20):
    output.write(sys.argv[2] * 100_000 + "\\n")
output._writer.join()
"""


def test_the_long_lines_of_two_workers_do_not_mix():
    reading, writing = os.pipe()
    command = [sys.executable, "-S", "-c", _WRITER, inspect.getfile(Output)]
    with ExitStack() as stack:
        workers = [stack.enter_context(Popen([*command, it], stdin=-1, stdout=-1, stderr=writing)) for it in "ab"]
        os.close(writing)
        for worker in workers:
            stack.callback(worker.kill)
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
        pipe = stack.enter_context(open(reading))
        assert {frozenset(pipe.readline()) for _ in range(40)} == {frozenset("a\n"), frozenset("b\n")}
