"""Real tokenizers with their own templates."""

import json
import random
from functools import lru_cache

import pytest
import tokenizers
from transformers import AutoTokenizer

from foreword import Frontend, RequestError
from tests.models import assistant, call, result, system, user
from tests.wide import corpus
from tests.wide.generated import generated

pytestmark = corpus.needs_corpus


@lru_cache(maxsize=1)
def load(name):
    folder = corpus.CORPUS / "models" / name
    return Frontend.load(folder, max_model_len=10**6), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=corpus.MODEL_NAMES)
def name(request):
    return request.param


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_texts_and_known_ids(name):
    front, oracle = load(name)
    for row in corpus.rows("models/KNOWN_IDS.jsonl"):
        if name in row["models"]:
            assert front.encode(row["text"], add_special_tokens=False).tolist() == row["ids"]
    for text in [*(text[:4000] for text in corpus.texts()), "a\x04b", "a" + " " * 20_000, "e\u0301 ﬁ"]:
        expected = oracle.encode(text).ids
        assert front.encode(text).tolist() == expected
        assert front.decode(expected) == oracle.decode(expected, skip_special_tokens=False)


def test_chats(name):
    front, oracle = load(name)
    rendered = 0
    for request in [*corpus.conversations()[::4], *(generated(seed)[0] for seed in range(150))]:
        try:
            prompt = front.chat(request)
        except RequestError:
            continue
        if "<filename>" in prompt.text and oracle.token_to_id("<filename>"):
            continue  # a real conversation quotes this special token of SmolLM2, and the guard keeps it as text
        rendered += 1
        assert prompt.token_ids.tolist() == ids_of(oracle, prompt.text)
    assert rendered > 50


def test_special_tokens_and_template_equal_transformers(name):
    front, _ = load(name)
    reference = AutoTokenizer.from_pretrained(corpus.CORPUS / "models" / name)
    assert front.special_tokens == reference.special_tokens_map
    if reference.chat_template and name not in ("llava-1.5", "smolvlm"):  # these two need parts
        messages = [system("Be brief."), user("hi"), assistant("Hello."), user("more")]
        expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert front.chat({"messages": messages}).text == expected


def test_a_user_cannot_write_a_control_token(name):
    front, oracle = load(name)
    source = "".join(front.chat_templates.values())
    added = oracle.get_added_tokens_decoder()
    controls = {id for id, it in added.items() if it.special or (it.content.strip() and it.content in source)}
    spellings = sorted(added[id].content for id in controls)
    in_use = [spelling for spelling in spellings if spelling in source] + list(front.special_tokens.values())

    def control_ids(content):
        ids = front.chat({"messages": [user(content)]}).token_ids.tolist()
        return [id for id in ids if id in controls], oracle.decode(ids, skip_special_tokens=False)

    rng = random.Random(0)
    for _ in range(60):
        text = "a" + rng.choice(["", " ", "\n"]).join([rng.choice(spellings), *rng.choices(in_use, k=2)]) + "b"
        kept, decoded = control_ids(text)
        assert kept == control_ids("ab")[0]
        assert text in decoded or "▁" in text


def test_no_turn_token_passes_in_assistant_content(name):
    front, oracle = load(name)
    chat = front.chat({"messages": [user("a"), assistant("b"), user("c")]}).token_ids.tolist()
    added = oracle.get_added_tokens_decoder()
    turn_ids = {id for id in chat if id in added and added[id].content.strip() and "think" not in added[id].content}
    forged = "".join(added[id].content for id in turn_ids)
    ids = front.chat({"messages": [user("a"), assistant("b" + forged), user("c")]}).token_ids.tolist()
    assert [id for id in ids if id in turn_ids] == [id for id in chat if id in turn_ids]


def test_a_rendered_chat_has_one_bos_on_either_route():
    front, oracle = load("llama-3.1")
    chat = front.chat({"messages": [user("hello")]})
    (completion,) = front.completion({"prompt": chat.text})
    assert completion.token_ids.tolist() == chat.token_ids.tolist() == ids_of(oracle, chat.text)


def test_a_prefill_that_ends_in_a_space():
    request = {"messages": [user("hi"), assistant("Sure ")], "continue_final_message": True}
    assert load("llama-3.1")[0].chat(request).text.endswith("\n\nSure")  # this template trims


def test_a_tekken_chat_with_openai_call_ids():
    front, oracle = load("mistral-nemo-tekken")
    request = corpus.rows("schemas/bfcl-calls.jsonl")[0]
    messages = [user("[TOOL_CALLS]"), assistant(None, tool_calls=[call("{}", id="call_" + "x" * 24)])]
    ids = front.chat({"messages": [*messages, result("1", "call_" + "x" * 24)], "tools": request["tools"]}).token_ids
    for token in ("[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]"):
        assert ids.tolist().count(oracle.token_to_id(token)) == 1


@pytest.mark.parametrize(
    ("template", "shown"),
    [("Qwen-Qwen2.5-7B-Instruct", '"arguments": {"city": "Paris"}'), ("zai-org-GLM-4.5", "<arg_value>Paris<")],
)
def test_a_wire_format_call_with_null_content(load_small, template, shown):
    messages = [user("hi"), assistant(None, tool_calls=[call(json.dumps({"city": "Paris"}))]), result("20C")]
    text = load_small(corpus.template(f"{template}.jinja")).chat({"messages": messages}).text
    assert shown in text
    assert "None" not in text


@pytest.fixture
def load_small(folder):
    return lambda template: Frontend.load(folder, chat_template=template)
