"""The playground's files and the routes behind it, over ASGI. The page itself is tested in wide/test_playground.py."""

import asyncio
import re
from pathlib import Path

import httpx
import pytest

import foreword.server
from foreword.server import App
from tests.models import TOOLS_TEMPLATE, WEATHER, assistant, oracle, oracle_ids, reference_text, system, user

RENDER = "/v1/chat/completions/render"
MESSAGES = [system("Be brief."), user("où ça?"), assistant("over there"), user("où ça?")]
CHAT = {"messages": MESSAGES, "tools": [WEATHER]}
TEXT = reference_text(TOOLS_TEMPLATE, MESSAGES, tools=[WEATHER])
FILES = sorted((Path(foreword.server.__file__).parent / "playground").iterdir())


def ask(app, method, path, **options):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await client.request(method, path, **options)

    return asyncio.run(send())


@pytest.fixture(scope="module")
def app(front):
    return App({"m": front, "alias": front})


@pytest.fixture
def post(app):
    return lambda path, body: ask(app, "POST", path, json=body)


def masked_text(ids, mask):
    return oracle().decode([id for id, bit in zip(ids, mask, strict=True) if bit], skip_special_tokens=False)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_every_file_is_served_without_a_key_under_a_strict_policy(front, file):
    path = "/" if file.name == "index.html" else f"/playground/{file.name}"
    response = ask(App({"m": front}, api_keys=["k"]), "GET", path)
    assert (response.status_code, response.content) == (200, file.read_bytes())
    assert file.suffix[1:].replace("js", "javascript") in response.headers["content-type"]
    policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)", response.text)


@pytest.mark.parametrize("path", ["/explain", "/diff", "/engines", "/playground/", "/playground/%2e%2e/app.py"])
def test_nothing_else_is_open(front, path):
    assert ask(App({"m": front}, api_keys=["k"]), "GET", path).status_code == 401


def test_other_paths_and_methods(app):
    assert [ask(app, "GET", f"/playground/{name}").status_code for name in ("%2e%2e/app.py", "no.js")] == [404, 404]
    refused = ask(app, "POST", "/")
    assert (refused.status_code, refused.headers["allow"]) == (405, "GET, HEAD")
    assert ask(app, "GET", "/engines").json() == {"m": None, "alias": None}
    assert {"/explain", "/diff", "/engines"} <= ask(app, "GET", "/openapi.json").json()["paths"].keys()


def test_explain(post):
    answer = post("/explain", CHAT).json()
    assert (answer["text"], answer["token_ids"]) == (TEXT, oracle_ids(TEXT))
    assert len(answer["token_texts"]) == sum(it["tokens"] for it in answer["usage"]) == len(answer["token_ids"])
    assert masked_text(answer["token_ids"], answer["assistant_mask"]) == "over there<|end|>"
    asked = [it for it in answer["spans"] if TEXT[it["char_start"] : it["char_end"]] == "où ça?"]
    assert [it["source"].removesuffix(".content") for it in asked] == ["messages[1]", "messages[3]"]
    assert (answer["constraint"], answer["mask_error"], answer["notes"]) == (None, None, [])


def test_explain_has_notes_and_the_constraint(post):
    messages = [user("a"), assistant("b", reasoning_content="old"), user("c")]
    schema = {"type": "object", "properties": {"shoe_size": {"type": "integer"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    answer = post("/explain", {"messages": messages, "response_format": wanted}).json()
    assert answer["notes"][0].startswith("messages[1]")
    assert "shoe_size" in str(answer["constraint"])


def test_diff(post):
    changed = [*MESSAGES[:2], assistant("over here"), MESSAGES[3]]
    ours, theirs = oracle_ids(TEXT), oracle_ids(reference_text(TOOLS_TEMPLATE, changed, tools=[WEATHER]))
    common = next(at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    answer = post("/diff", {"a": CHAT, "b": CHAT | {"messages": changed, "model": "alias"}}).json()
    assert (answer["equal"], answer["common_tokens"]) == (False, common)
    for side, ids in (("a", ours), ("b", theirs)):
        assert (answer[side]["length"], answer[side]["token_id"]) == (len(ids), ids[common])
        assert answer[side]["source"].startswith("messages[2]")
    same = post("/diff", {"a": CHAT, "b": CHAT | {"temperature": 0}}).json()
    assert (same["equal"], same["common_tokens"]) == (True, len(ours))


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/explain", {}, 400, "messages"),
        ("/explain", [], 400, None),
        ("/explain", {"messages": [{"role": "robot", "content": "a"}]}, 400, "messages[0].role"),
        ("/explain", CHAT | {"model": "absent"}, 404, "model"),
        ("/diff", {"a": CHAT}, 400, "b"),
        ("/diff", {"a": "text", "b": CHAT}, 400, "a"),
        ("/diff", {"a": CHAT, "b": {}}, 400, "b.messages"),
        ("/diff", {"a": CHAT | {"temperature": 9}, "b": CHAT}, 400, "a.temperature"),
        ("/diff", {"a": CHAT, "b": {"messages": [{"role": "robot", "content": "a"}]}}, 400, "b.messages[0].role"),
        ("/diff", {"a": CHAT | {"model": "m"}, "b": CHAT | {"model": "alias"}}, 400, "b.model"),
        ("/diff", {"a": CHAT, "b": CHAT, "model": "absent"}, 404, "model"),
        (RENDER, CHAT | {"return_spans": "all"}, 400, "return_spans"),
    ],
)
def test_errors_name_the_field(post, path, body, status, param):
    response = post(path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_render_gives_offsets_a_mask_and_spans_on_request(post):
    flags = dict.fromkeys(["return_token_offsets", "return_assistant_tokens_mask", "return_spans"], True)
    answer = post(RENDER, CHAT | flags).json()
    assert answer["token_offsets"] == [list(it) for it in oracle().encode(TEXT, add_special_tokens=False).offsets]
    assert masked_text(answer["token_ids"], answer["assistant_tokens_mask"]) == "over there<|end|>"
    assert answer["spans"] == post("/explain", CHAT).json()["spans"]
    plain = post(RENDER, CHAT).json()
    assert [plain.get(name) for name in ("token_offsets", "assistant_tokens_mask", "spans")] == [None] * 3
