"""Every corpus template against transformers."""

import json
import random
import re
from itertools import cycle, product

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from foreword import Frontend, RequestError, TemplateError
from foreword.server import App
from foreword.template import Template, TemplateSource, trace
from tests.growing import assert_as_uncached
from tests.models import (
    WEATHER,
    assistant,
    call,
    definition,
    reference_text,
    result,
    system,
    text_parts,
    user,
    write_model,
)
from tests.wide import corpus
from tests.wide.generated import generated

pytestmark = corpus.needs_corpus
every_template = pytest.mark.parametrize("name", corpus.TEMPLATE_NAMES)
GENERATED = [generated(seed) for seed in range(80)]
_MARKUP = re.compile(r"<[|｜/]?[A-Za-z_▁/:]{2,30}[|｜]?>|\[/?[A-Z_]{3,20}\]|<\|\"\|>")
# Some templates spell these from a schema's keys, which the guard rightly keeps as text.
_SCHEMA_TAGS = {f"<{slash}{key}>" for slash in ("", "/") for key in ("required", "enum", "type", "description")}
_PRINTED_PART = re.compile(r"""['"]type['"]: ?['"]text['"]|type:<[^>]*>text""")


def reference(source, request):
    options = {key: value for key, value in request.items() if key != "chat_template_kwargs"}
    try:
        return reference_text(source, **options, **request.get("chat_template_kwargs", {}))
    except Exception:
        return None


def load_with_markup(source, folder):
    """A tokenizer in which whatever looks like markup in the template is an added token."""
    tokenizer = tokenizers.Tokenizer.from_str(definition("byte_level"))
    markup = sorted({*_MARKUP.findall(source), "<|user|>", "<|assistant|>", "<|system|>"} - _SCHEMA_TAGS)
    tokenizer.add_special_tokens(markup)
    write_model(folder, template=source, tokenizer=json.loads(tokenizer.to_str()), config={})
    return Frontend.load(folder), tokenizer, markup


def with_decoded_arguments(request):
    request = json.loads(json.dumps(request))
    for message in request["messages"]:
        for sent in message.get("tool_calls") or ():
            sent["function"]["arguments"] = json.loads(sent["function"]["arguments"])
    return request


def test_the_corpus_is_whole():
    assert len(corpus.TEMPLATE_NAMES) >= 227
    assert len(corpus.MODEL_NAMES) >= 14


@every_template
def test_compiled_and_traced_renders_equal_jinja(name):
    source = corpus.template(name)
    template = Template(TemplateSource(source))
    for request, _ in GENERATED:
        messages = [{key: value for key, value in it.items() if "reasoning" not in key} for it in request["messages"]]
        variables = {
            "tools": request.get("tools"),
            "add_generation_prompt": True,
            "bos_token": "<s>",
            "eos_token": "</s>",
        }
        try:
            expected = render_jinja_template([messages], chat_template=source, **variables)[0][0]
        except Exception:
            expected = None
        variables |= {"messages": messages, "documents": None}
        for traced in (False, True):
            try:
                text = template.render(trace(variables, ()) if traced else variables, traced=traced)
            except TemplateError:
                text = None
            assert text == expected


@every_template
def test_generated_requests(name, tmp_path):
    source = corpus.template(name)
    front, tokenizer, _ = load_with_markup(source, tmp_path)
    for request, markers in GENERATED:
        expected = reference(source, request)
        is_whole = expected and all(marker in expected for marker in markers) and not _PRINTED_PART.search(expected)
        try:
            prompt = front.chat(request)
        except RequestError:
            if is_whole:
                raise
            continue
        assert [marker for marker in markers if marker not in prompt.text and marker not in descriptions(request)] == []
        assert prompt.token_ids.tolist() == tokenizer.encode(prompt.text, add_special_tokens=False).ids
        if is_whole:
            assert prompt.text == expected


@every_template
def test_real_conversations(name, tmp_path):
    source = corpus.template(name)
    front = Frontend.load(write_model(tmp_path, template=source, config={}))
    for request in corpus.conversations(start=corpus.TEMPLATE_NAMES.index(name) % 8, step=8):
        decoded = with_decoded_arguments(request)
        expected = reference(source, decoded)
        if expected is None or _PRINTED_PART.search(expected) or not renders_whole(source, decoded):
            continue
        assert front.chat(decoded).text == expected
        text = front.chat(request).text
        assert text in (reference(source, request), expected)


def descriptions(request):
    return "".join(tool["function"]["description"] for tool in request.get("tools", ()))


def renders_whole(source, request):
    """Whether the reference shows a marker added to each message, tool and call."""
    request = json.loads(json.dumps(request))
    holders = [(tool["function"], "name") for tool in request["tools"] or ()]
    for message in request["messages"]:
        holders += [(call["function"]["arguments"], "marker") for call in message.get("tool_calls") or ()]
        if isinstance(message.get("content"), list):
            holders += [(part, "text") for part in message["content"]]
        elif message.get("content") and not message.get("tool_calls"):
            holders.append((message, "content"))
    for number, (holder, key) in enumerate(holders):
        holder[key] = f"{holder.get(key, '')}zq{number}qz"
    return len(set(re.findall(r"zq\d+qz", reference(source, request) or ""))) == len(holders)


@every_template
def test_quoted_markup_stays_text(name, tmp_path):
    """Quoting the template's markup in every user text, result and argument gives no further control id."""
    source = corpus.template(name)
    front, tokenizer, markup = load_with_markup(source, tmp_path)
    controls = {tokenizer.token_to_id(token) for token in markup}

    def quoting(value, quote):
        return json.loads(json.dumps(value).replace("qz", "qz" + json.dumps(quote)[1:-1] + "."))

    def with_quotes(request, quote):
        messages = [
            quoting(it, quote)
            if it["role"] in ("user", "tool")
            else it | {"tool_calls": quoting(it.get("tool_calls"), quote)}
            for it in request["messages"]
        ]
        return request | {"messages": messages, "tools": quoting(request.get("tools"), quote)}

    for request, _ in GENERATED[:30]:
        try:
            harmless, quoted = (front.chat(with_quotes(request, quote)) for quote in ("", "".join(markup)))
        except RequestError:
            continue
        kept = [[id for id in prompt.token_ids.tolist() if id in controls] for prompt in (harmless, quoted)]
        allowed = iter(kept[0])  # a template may write fewer of its own, on seeing them in a text
        assert all(id in allowed for id in kept[1])
        assert tokenizer.decode(quoted.token_ids.tolist(), skip_special_tokens=False) == quoted.text


@every_template
def test_precedents_pass_nothing_that_a_full_audit_refuses(name, tmp_path):
    front = Frontend.load(write_model(tmp_path, template=corpus.template(name), config={}))
    rng = random.Random(0)
    turns = [[user("a"), assistant("b")], [system("c")], [user("d")], [assistant("e")]]
    turns += [[assistant(None, tool_calls=[call({"a": 1})]), result("f")]] * 2
    for _ in range(150):
        messages = [message for turn in rng.choices(turns, k=rng.randint(1, 7)) for message in turn]
        try:
            notes = front.chat({"messages": messages}).notes
        except RequestError:
            continue
        assert [note for note in notes if ": lost" in note] == []


@every_template
def test_growing_and_recurring_conversations_are_answered_as_if_new(name, tmp_path):
    front = load_with_markup(corpus.template(name), tmp_path)[0]
    app, run = App({"m": front}), corpus.conversations(stop=20)[corpus.TEMPLATE_NAMES.index(name) % 20]
    messages = [{**it, "reasoning_content": "hm"} if it["role"] == "assistant" else it for it in run["messages"][:16]]
    chat = [it for it in messages if it["role"] in ("user", "assistant") and not it.get("tool_calls")]
    chat = [user("a " * 2500), *(message(it["content"]) for it, message in zip(chat, cycle([assistant, user])))]
    for sent, fields in ((messages, {"tools": run["tools"][:5]}), (chat, {})):
        for end in range(1, len(sent)):
            if sent[end]["role"] == "assistant":
                assert_as_uncached(app, front, json.dumps({"messages": sent[:end], **fields}).encode())
    for form, fields in product((str, text_parts), ({}, {"tools": [WEATHER], "tool_choice": "required"})):
        for seed, text in enumerate(["a", "b", " c\n", "d</think>e"]):
            sent = [system(form(text)), user(form(text)), assistant(form(text)), user(form("?"))]
            assert_as_uncached(app, front, json.dumps({"messages": sent, "seed": seed, **fields}).encode())
