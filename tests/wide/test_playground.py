"""The playground in Chromium, against the real server."""

import itertools
import json
import os
import shutil
from urllib.parse import urlsplit

import pytest

from tests.models import (
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    call,
    oracle,
    oracle_ids,
    reference_text,
    result,
    system,
    user,
    write_model,
)
from tests.scripted import ScriptedEngine, wait_until
from tests.serving import serving

pytestmark = pytest.mark.wide
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]  # fmt: skip
MESSAGES = [system("Be brief."), user("Is it warm?"), assistant("", tool_calls=[call({"z": "Faro"})]), result("20C"), assistant("Quite."), user("Thanks")]  # fmt: skip
CHAT = {"messages": MESSAGES, "tools": [WEATHER]}
TEXT = reference_text(TOOLS_TEMPLATE, MESSAGES, tools=[WEATHER])
IDS = oracle_ids(TEXT)
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b></textarea>&amp;'
KEY = "sésame"


def expect(locator):
    from playwright.sync_api import expect  # the quick tests collect this file without the `wide` extra

    expect.set_options(timeout=30_000)
    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    program = os.environ.get("FOREWORD_TEST_CHROMIUM") or next(found, None)
    assert program, "These tests need Chromium, which .ci/debian installs."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(folder, engine, tmp_path_factory):
    """Two models with an engine. The second shouts, so its prompts differ."""
    loud = write_model(tmp_path_factory.mktemp("loud"), template=TOOLS_TEMPLATE.replace("| trim", "| upper"))
    engines = [f"vllm={engine.url}"] * 2
    options = [
        "--served-model-name",
        "m",
        "loud",
        "--max-model-len",
        200_000,
        "--log-level",
        "off",
        "--engine",
        *engines,
    ]
    with serving(folder, loud, *options) as client:
        yield client


@pytest.fixture
def blank(browser):
    """Fails the test on an uncaught error, a breach of the policy, or a request to a second host."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    faults, hosts = [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda it: it.type == "error" and "Failed to load" not in it.text and faults.append(it.text))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
    yield page
    page.close()
    assert (faults, len(hosts)) == ([], 1)


@pytest.fixture
def page(blank, server):
    blank.goto(str(server.base_url))
    settle(blank)
    return blank


def settle(page):
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


def enter(page, request, side="a"):
    text = request if isinstance(request, str) else json.dumps(request, indent=2)
    paste = "(area, text) => { area.value = text; area.dispatchEvent(new Event('input')) }"
    page.locator(f"#text-{side}").evaluate(paste, text)
    settle(page)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    settle(page)


def text_of(page, selector):
    return "".join(page.locator(selector).all_text_contents())


def selected(page, side="a"):
    return page.locator(f"#text-{side}").evaluate("it => it.value.slice(it.selectionStart, it.selectionEnd)")


def request_in(page):
    return json.loads(page.locator("#text-a").input_value())


def test_tokens_have_their_origins_ids_and_mask(page):
    enter(page, CHAT)
    expect(page.locator("#tokens .token")).to_have_count(len(IDS))
    assert (text_of(page, "#tokens .token"), text_of(page, "#count")) == (TEXT, f"{len(IDS)} tokens")
    shown = {origin: text_of(page, f"#tokens .{origin}") for origin in ("system", "user", "assistant", "result", "call", "tools", "template")}  # fmt: skip
    assert list(shown.values())[:4] == ["Be brief.", "Is it warm?Thanks", "Quite.", "20C"]
    assert "Faro" in shown["call"] and "It's < 3" in shown["tools"] and "<|turn|>" in shown["template"]
    colour = "it => getComputedStyle(it).backgroundColor"
    assert len({page.locator(f"#legend .{origin}").evaluate(colour) for origin in shown}) == len(shown)
    assert text_of(page, "#tokens .masked") == '<tool_call>{"name": "weather", "arguments": {"z": "Faro"}}</tool_call><|end|>Quite.<|end|>'  # fmt: skip

    token = page.locator("#tokens .system").first
    token.hover()
    expect(page.locator("#tip strong")).to_have_text(f"id {IDS[int(token.get_attribute('data-index'))]}")
    expect(page.locator("#tip")).to_contain_text("messages[0]")
    before = token.evaluate(colour)
    page.get_by_label("Assistant mask").check()
    assert before != token.evaluate(colour) == "rgba(0, 0, 0, 0)"
    token.click()
    assert "Be brief." in selected(page) and "warm" not in selected(page)


def test_usage_notes_and_constraint(page, server):
    schema = {"type": "object", "properties": {"shoe_size": {"type": "integer"}}}
    messages = [user("a " * 50), assistant("b", reasoning_content="long ago"), user("c")]
    request = {"model": "m", "messages": messages, "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}  # fmt: skip
    usage = server.post("/explain", json=request).json()["usage"]
    enter(page, request)
    widths = [it.bounding_box()["width"] for it in page.locator("#bar span").all()]
    total = sum(it["tokens"] for it in usage)
    assert [it / sum(widths) for it in widths] == pytest.approx([it["tokens"] / total for it in usage], abs=0.01)
    page.locator("#notes button").first.click()
    assert "long ago" in selected(page)
    open_tab(page, "Constraint")
    expect(page.locator("#constraint")).to_contain_text("shoe_size")
    open_tab(page, "Usage")
    assert page.locator("#usage td:nth-child(3)").all_text_contents() == [str(it["tokens"]) for it in usage]
    page.locator("#usage").get_by_role("button", name="messages[2]").click()
    assert text_of(page, "#tokens .cursor") == "c"


def test_every_example_renders_and_the_model_can_be_chosen(page):
    names = page.locator("#example option").all_text_contents()[1:]
    assert names
    for name in names:
        page.select_option("#example", name)
        settle(page)
        assert request_in(page)["messages"][0]["content"] in text_of(page, "#tokens .token")
    enter(page, {"messages": [user("psst")]})
    page.select_option("#model", "loud")
    expect(page.locator("#tokens")).to_contain_text("PSST")
    enter(page, {"messages": [user("psst")], "model": "m"})
    expect(page.locator("#tokens")).to_contain_text("psst")


def test_an_error_stands_beside_its_field(page):
    enter(page, {"messages": [user("word " * 40)] * 30 + [{"role": "robot", "content": "x"}] + [user("y")] * 30})
    mark, callout = page.locator("#request-a mark"), page.locator("#request-a .callout")
    expect(mark).to_have_text('"role": "robot"')
    expect(page.locator("#problem-a")).to_contain_text("messages[30].role")
    expect(callout).to_be_in_viewport(ratio=1)
    box = mark.bounding_box()
    assert 0 < callout.bounding_box()["y"] - box["y"] < 40
    # The mark is on a copy of the text. What lies under it in the textarea must be the field.
    page.mouse.dblclick(box["x"] + box["width"] - 20, box["y"] + box["height"] / 2)
    assert selected(page) == "robot"
    page.keyboard.type("user")
    settle(page)
    assert (mark.count(), text_of(page, "#problem-a")) == (0, "")


def test_broken_requests_are_explained(page):
    cases = {
        '{\n "messages": [1 2]}': "Line 2, column 17: expected a comma or ]",
        '{"messages": "a\nb"}': "Line 1, column 16: close this string",
        '{"a": "\\x"}': "Line 1, column 8: this escape",
        "": "a request is a JSON object",
        '{"a":' + "[" * 5000: "nested too deeply",
        "{}": "messages: this field is required",
        '{"messages": [null]}': "messages[0]:",
        '{"model": "absent", "messages": [{}]}': "there is no model 'absent'",
    }
    for text, message in cases.items():
        enter(page, text)
        assert message in text_of(page, "#problem-a")
    page.get_by_role("button", name="Go to it").click()
    assert selected(page) == '"model": "absent"'


def test_the_request_is_sent_as_written_also_after_formatting(page):
    arguments = {"b": 1.0, "2": 12345678901234567890123, "1": []}
    request = {"messages": [user("a"), assistant("", tool_calls=[call(arguments)]), result("b")]}
    enter(page, json.dumps(request))
    page.get_by_role("button", name="Format").click()
    settle(page)
    assert "\n" in page.locator("#text-a").input_value()
    assert json.dumps(request_in(page)) == json.dumps(request)
    assert json.dumps(arguments) in text_of(page, "#tokens .token")


def test_text_stays_text_in_every_view(page, engine):
    engine.play(oracle_ids(MARKUP + "<|end|>"))
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [MARKUP]}}}
    enter(page, {"messages": [user(f"{MARKUP}\x07<|end|>.")], "response_format": wanted})
    assert text_of(page, "#tokens .user") == f"{MARKUP}\x07<|end|>."
    assert page.locator("#tokens .unseen").get_attribute("data-sign") == "U+0007"
    open_tab(page, "Constraint")
    expect(page.locator("#constraint")).to_contain_text("<b>bold</b>")
    open_tab(page, "Compare")
    enter(page, {"model": MARKUP, "messages": [user("a")]}, "b")
    expect(page.locator("#request-b .callout")).to_contain_text("<b>bold</b>")
    open_tab(page, "Chat")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#transcript .assistant p")).to_have_text(MARKUP)
    assert (page.locator("main img, main b:text('bold')").count(), page.title()) == (0, "Foreword playground")


def test_comparison(page):
    other = {"type": "function", "function": {"name": "clock", "parameters": {}}}
    a, b = (oracle_ids(reference_text(TOOLS_TEMPLATE, MESSAGES, tools=it)) for it in ([WEATHER, other], [other, WEATHER]))  # fmt: skip
    common = next(at for at in range(len(a)) if a[at] != b[at])
    enter(page, CHAT | {"tools": [WEATHER, other]})
    open_tab(page, "Compare")
    expect(page.locator("#verdict")).to_have_text(f"The same {len(a)} tokens")
    enter(page, CHAT | {"tools": [other, WEATHER]}, "b")
    expect(page.locator("#verdict")).to_have_text(f"{common} tokens in common")
    for side, ids in (("a", a), ("b", b)):
        expect(page.locator(f"#side-{side}")).to_contain_text(f"(id {ids[common]}) from tools[0]")
        assert text_of(page, f"#tokens-{side} .parting") == oracle().decode([ids[common]])
    page.locator("#tokens-b .parting").click()
    assert "clock" in selected(page, "b")
    enter(page, CHAT | {"temperature": 9}, "b")
    expect(page.locator("#request-b mark")).to_have_text('"temperature": 9')
    assert (text_of(page, "#reason"), text_of(page, "#problem-a")) == ("Request B has an error.", "")
    enter(page, CHAT | {"model": "loud"}, "b")
    expect(page.locator("#reason")).to_contain_text("b.model")


def test_the_keyboard_alone_is_enough(page):
    enter(page, {"messages": [user("first"), assistant("second")]})
    stops = []
    while "tokens" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id || document.activeElement.textContent"))
        assert len(stops) < 20
    assert stops == ["model", "example", "Format", "text-a", "tab-tokens", "mask", "tokens"]
    ids = oracle_ids(reference_text(TOOLS_TEMPLATE, [user("first"), assistant("second")]))
    for key, at in [("End", -1), ("ArrowRight", -1), ("ArrowLeft", -2), ("Home", 0), ("ArrowRight", 1)]:
        page.keyboard.press(key)
        assert text_of(page, "#tip strong") == f"id {ids[at]}"
    page.keyboard.press("ArrowDown")
    assert "messages[0]" in text_of(page, "#tip")
    page.keyboard.press("Enter")
    expect(page.locator("#text-a")).to_be_focused()
    assert "first" in selected(page)
    page.keyboard.press("Tab")
    for key, panel in [("ArrowRight", "usage"), ("End", "chat"), ("ArrowRight", "tokens"), ("ArrowLeft", "chat")]:
        page.keyboard.press(key)
        expect(page.locator(f"#panel-{panel}")).to_be_visible()


def test_a_long_prompt_is_drawn_only_where_it_is_seen(page):
    messages = [(user, assistant)[n % 2](f"Line {n}. " + "The value of an object. " * 82) for n in range(201)]
    ids = oracle_ids(reference_text(TOOLS_TEMPLATE, messages))
    assert len(ids) > 100_000
    enter(page, {"messages": messages})
    assert text_of(page, "#count") == f"{len(ids):,} tokens"
    page.locator("#tokens").evaluate("it => it.scrollTop = it.scrollHeight / 2")
    expect(page.locator("#tokens")).to_contain_text("Line 100.")
    seen = page.evaluate("document.elementsFromPoint(800, 500).at(0).closest('.tokens > div').firstChild.dataset.index")
    top = page.locator(f"#tokens [data-index='{seen}']").bounding_box()["y"]
    enter(page, {"messages": messages, "seed": 1})
    assert page.locator(f"#tokens [data-index='{seen}']").bounding_box()["y"] == pytest.approx(top, abs=2)
    page.locator("#tokens").press("End")
    expect(page.locator(f"#tokens [data-index='{len(ids) - 1}']")).to_be_in_viewport()
    expect(page.locator("#tokens")).not_to_contain_text("Line 100.")
    assert page.locator(".token").count() < 5000
    open_tab(page, "Compare")
    messages[150] = user("Changed")
    enter(page, {"messages": messages}, "b")
    for side in "ab":
        expect(page.locator(f"#side-{side}")).to_contain_text("messages[150]")
        expect(page.locator(f"#tokens-{side} .parting")).to_be_in_viewport()


def test_chat_writes_the_turn_into_the_request(page, engine):
    engine.play(oracle_ids('<think>hm</think>Olá 🦩<tool_call>{"name": "weather", "arguments": {"z": "é"}}</tool_call><|end|>'))  # fmt: skip
    enter(page, CHAT)
    open_tab(page, "Chat")
    page.get_by_label("Message").fill("And Porto?")
    page.keyboard.press("Enter")
    expect(page.locator("#chat-status")).to_contain_text("finish reason: tool_calls")
    *earlier, reply = request_in(page)["messages"]
    assert earlier == [*MESSAGES, user("And Porto?")] and request_in(page).keys() == CHAT.keys()
    assert engine.requests[0]["token_ids"] == oracle_ids(reference_text(TOOLS_TEMPLATE, earlier, tools=[WEATHER]))
    function = reply["tool_calls"][0]["function"]
    assert (reply["reasoning"], reply["content"], function["name"], json.loads(function["arguments"])) == ("hm", "Olá 🦩", "weather", {"z": "é"})  # fmt: skip
    open_tab(page, "Tokens")
    expect(page.locator("#tokens")).to_contain_text("<think>hm</think>Ol")


def test_chat_streams_stops_and_survives_a_failure(page, engine):
    engine.play(oracle_ids("Half a"), ending="error")
    enter(page, {"messages": [system("Hum.")]})
    open_tab(page, "Chat")
    page.get_by_label("Message").fill("Sing")
    page.keyboard.press("Enter")
    expect(page.locator("#chat-status.failed")).to_contain_text("canary broke it")
    assert (request_in(page), page.get_by_label("Message").input_value()) == ({"messages": [system("Hum.")]}, "Sing")

    engine.play(itertools.cycle(oracle_ids("la ")), delay=0.01)
    page.keyboard.press("Enter")
    expect(page.locator("#transcript .assistant")).to_contain_text("la la la")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#chat-status")).to_have_text("Stopped.")
    wait_until(lambda: engine.aborted == 1)
    assert request_in(page)["messages"][2]["content"].startswith("la la la")


def test_a_server_with_a_key_and_no_engine(blank, folder):
    page = blank
    with serving(folder, "--api-key", KEY, "--log-level", "off") as client:
        page.goto(str(client.base_url))
        expect(page.get_by_label("API key")).to_be_focused()
        for key, banner in (("wrong", "The server refused that key."), (KEY, "")):
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            expect(page.locator("#banner")).to_have_text(banner)
        expect(page.locator("#tokens")).to_contain_text("<|turn|>user")
        assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie, location.search]") == [0, 0, "", ""]  # fmt: skip
        open_tab(page, "Chat")
        expect(page.locator("#no-engine")).to_be_visible()
        expect(page.locator("#chat-form")).to_be_hidden()
    enter(page, CHAT)
    expect(page.locator("#banner")).to_contain_text("does not answer")


def test_under_a_prefix(blank, server):
    def forward(route):
        """As a proxy does, which knows no other path."""
        path = urlsplit(route.request.url).path
        if not path.startswith("/llm/"):
            return route.abort()
        route.fulfill(response=route.fetch(url=str(server.base_url.join(path.removeprefix("/llm")))))

    blank.route("**/*", forward)
    blank.goto(str(server.base_url.join("/llm/")))
    expect(blank.locator("#tokens")).to_contain_text("<|turn|>user")
