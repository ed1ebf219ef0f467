"""Constraints, judged by jsonschema, llguidance and (in the wide tests) xgrammar."""

import json
from itertools import combinations
from random import Random

import jsonschema
import pytest

from foreword import RequestError
from tests.formats import ARGUMENTS, CALLS, REPLIES, TOOLS
from tests.grammars import llguidance_accepts, sample, xgrammar_accepts
from tests.models import assistant, user
from tests.replies import ids_of, one_by_one, read, summary

NAMED = {"type": "function", "function": {"name": "run"}}
STRICT = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}, TOOLS[1]]
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer"}},
    "required": ["age"],
    "additionalProperties": False,
}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
# One call, where the format has no more.
CANONICAL = REPLIES | {
    "llama-json": REPLIES["llama-json"].partition("; ")[0],
    "gpt-oss": REPLIES["gpt-oss"].partition("<|end|>")[0],
}
ONE_CALL = REPLIES["hermes"].partition("\n<tool_call>")[0]


def ask(front, **fields):
    return front.chat({"messages": [user("hi")], **fields})


@pytest.fixture(params=["llguidance", pytest.param("xgrammar", marks=pytest.mark.wide)])
def accepts(request):
    def accepts(front, text, **fields):
        constraint = ask(front, **fields).constraint
        if request.param == "xgrammar":
            return xgrammar_accepts(constraint.structural_tag, text)
        return llguidance_accepts(front, constraint.llguidance, text)

    return accepts


@pytest.mark.parametrize("name", CANONICAL)
@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}], ids=["required", "auto"]
)
def test_calls_in_the_models_own_syntax(speaking, accepts, name, fields):
    front, text = speaking(name), CANONICAL[name]
    assert accepts(front, text, **fields)
    for wrong in (text.replace("run", "ran"), text.replace("3", "-3"), text.replace("count", "total"), text[:-25]):
        assert not accepts(front, wrong, **fields)
    prose = {
        "gpt-oss": "<|channel|>final<|message|>Hi.",
        "kimi-k3": "<|open|>response<|sep|>Hi.<|close|>response<|sep|>",
    }
    assert accepts(front, prose.get(name, "Hi, a < b."), **fields) == ("tool_choice" not in fields)


def requiring(schema):
    return {"tools": [{"type": "function", "function": {"name": "run", "parameters": schema}}], "tool_choice": NAMED}


@pytest.mark.parametrize("name", [it for it in REPLIES if it != "minimax-m3"])  # whose nested values are not enforced
def test_whatever_a_grammar_allows_is_read_as_a_valid_call(speaking, name):
    properties = {
        "mixed": {"enum": ["a", 2, None]},
        "either": {"anyOf": [{"type": "string", "enum": ["b"]}, {"type": "integer", "maximum": -1}]},
        "code": {"type": "string"},
        "list": {"type": "array", "items": PERSON},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["mixed", "either"],
        "additionalProperties": False,
    }
    front = speaking(name)
    prompt = ask(front, **requiring(schema), chat_template_kwargs={"closed": True})
    likely = ids_of(front, REPLIES[name])
    replies = [ids for seed in range(12) if (ids := sample(front, prompt.constraint.llguidance, Random(seed), likely))]
    assert replies
    for ids in replies:
        _, content, ((_, arguments),) = summary(read(front, prompt, one_by_one(ids)))
        assert not (content or "").strip()
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("required", ["", "a", "c", "be"])
def test_any_optional_parameters_may_be_left_out(speaking, accepts, required):
    fields = requiring({"properties": {key: {"const": 1} for key in "abcde"}, "required": list(required)})
    for keys in (keys for count in range(6) for keys in combinations("abcde", count)):
        text = f"[run({', '.join(f'{key}=1' for key in keys)})]"
        assert accepts(speaking("pythonic"), text, **fields) == (set(required) <= set(keys))


@pytest.mark.parametrize("name", ["pythonic", "gemma-4"])
def test_a_grammar_stays_small_for_a_wide_or_recursive_schema(speaking, name):
    wide = {"properties": {f"p{number}": {"type": "integer"} for number in range(400)}}
    recursive = {"type": "object", "properties": {key: {"$ref": "#"} for key in "abcdef"}}
    for schema in (wide, recursive):
        prompt = ask(speaking(name), **requiring(schema))
        assert len(prompt.constraint.structural_tag) < 1_000_000
    assert any("only a part" in note for note in prompt.notes)


@pytest.mark.parametrize("name", ["qwen-xml", "deepseek-v4", "gemma-4", "pythonic"])
@pytest.mark.parametrize("key", ["größe", "$top", "first name", "2d"])
def test_a_tool_that_is_not_strict_keeps_its_odd_keys(speaking, accepts, name, key):
    assert accepts(
        speaking(name),
        REPLIES[name].replace("count", key),
        tools=[TOOLS[0], {"type": "function", "function": {"name": "now", "strict": True}}],
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", """[run(a=[{'b': [[{"c": [-1.5e3, None, 'é\\'\\u00e9']}]], 'd': {}}])]"""),
        ("gemma-4", '<|tool_call>call:run{a:[{b:[[{c:[-1.5e3,null,<|"|>é <|x "<<|"|>]}]],d:{}}]}<tool_call|>'),
    ],
)
def test_a_value_without_a_schema_may_nest_to_any_depth(speaking, accepts, name, text):
    fields = requiring({"properties": {"a": {}}})
    assert accepts(speaking(name), text, **fields)
    assert not accepts(speaking(name), text.replace("]],", "],"), **fields)


def test_a_python_string_has_only_escapes_that_can_be_read(speaking, accepts):
    fields = requiring({"properties": {"a": {"type": "string"}}})
    assert accepts(speaking("pythonic"), r"[run(a='\u00e9\x41\d')]", **fields)
    assert not accepts(speaking("pythonic"), r"[run(a='C:\users')]", **fields)


def test_how_many_calls_and_of_which_tools(speaking, accepts):
    front, both = speaking("hermes"), REPLIES["hermes"]
    only_now = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]},
    }
    may_call_now = only_now | {"allowed_tools": only_now["allowed_tools"] | {"mode": "auto"}}
    for fields, good, bad in [
        ({"tool_choice": may_call_now}, "Hi.", ONE_CALL),
        ({"tool_choice": may_call_now}, "So:" + both.removeprefix(ONE_CALL), both),
        ({"tool_choice": NAMED}, ONE_CALL, both),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ONE_CALL, both),
        ({"parallel_tool_calls": False}, "So:\n" + ONE_CALL, both),
        ({"tool_choice": only_now}, both.removeprefix(ONE_CALL + "\n"), ONE_CALL),
        ({"response_format": AS_PERSON}, ONE_CALL, "Hi."),
        ({"response_format": AS_PERSON}, '{"age": 1}', '{"age": "1"}'),
    ]:
        assert accepts(front, good, tools=TOOLS, **fields)
        assert not accepts(front, bad, tools=TOOLS, **fields)


@pytest.mark.parametrize(
    ("kwargs", "thought", "is_allowed"),
    [
        ({}, "<think>\nhm <b>\n</think>\n\n", True),
        ({}, "", True),
        ({"opened": True}, "hm</think>", True),
        ({"opened": True}, "", False),
        ({"closed": True}, "<think>hm</think>", False),
    ],
)
def test_a_model_may_think_first(speaking, accepts, kwargs, thought, is_allowed):
    for fields, text in [
        ({"tools": TOOLS, "tool_choice": "required"}, ONE_CALL),
        ({"response_format": AS_PERSON}, '{"age": 1}'),
    ]:
        assert accepts(speaking("hermes"), thought + text, chat_template_kwargs=kwargs, **fields) == is_allowed


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"structured_outputs": {"json": json.dumps(PERSON)}}, '{"age": 1}', "{}"),
        ({"response_format": {"type": "json_object", "schema": PERSON}}, '{"age": 1}', "{}"),
        ({"structured_outputs": {"regex": r"\d+/[a-c]"}}, "12/b", "12/d"),
        ({"structured_outputs": {"choice": ["yes", 'n"o']}}, 'n"o', "maybe"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]+'}}, "a12", "b"),
    ],
)
@pytest.mark.parametrize("thought", ["", "hm</think>"])
def test_answers(speaking, accepts, fields, good, bad, thought):
    kwargs = {"opened": True} if thought else {"closed": True}
    assert accepts(speaking("hermes"), thought + good, chat_template_kwargs=kwargs, **fields)
    assert not accepts(speaking("hermes"), thought + bad, chat_template_kwargs=kwargs, **fields)


def test_a_keyword_that_one_engine_lacks_is_no_fault(speaking, accepts):
    schema = {
        "type": "array",
        "uniqueItems": True,
        "items": {"oneOf": [{"type": "integer"}, {"type": "string", "format": "odd"}]},
        "x-guidance": {"no": 1},
    }
    assert accepts(speaking("hermes"), '[1, "a"]', structured_outputs={"json": schema})


def test_plain_schemas_keep_definitions_that_share_a_name(speaking):
    other = {
        "properties": {"count": {"$ref": "#/$defs/Count"}, "next": {"$ref": "#"}},
        "$defs": {"Count": {"type": "string"}},
    }
    tools = [TOOLS[0], {"type": "function", "function": {"name": "other", "parameters": other}}]
    required = jsonschema.Draft202012Validator(
        ask(speaking("hermes"), tools=tools, tool_choice="required").constraint.json_schema
    )
    assert required.is_valid(
        [{"name": "run", "parameters": ARGUMENTS}, {"name": "other", "parameters": {"next": {"count": "a"}}}]
    )
    for name, parameters in [
        ("run", ARGUMENTS | {"count": "a"}),
        ("other", {"count": 1}),
        ("other", {"next": {"count": 1}}),
        ("x", {}),
    ]:
        assert not required.is_valid([{"name": name, "parameters": parameters}])
    assert not required.is_valid([])
    assert (
        ask(speaking("hermes"), tools=tools, tool_choice=NAMED).constraint.json_schema
        == TOOLS[0]["function"]["parameters"]
    )


def test_no_constraint_where_the_reply_is_free(speaking):
    for fields in (
        {},
        {"tools": TOOLS},
        {"tools": STRICT, "tool_choice": "none"},
        {"response_format": {"type": "text"}},
    ):
        assert ask(speaking("hermes"), **fields).constraint is None


def test_what_is_not_enforced_is_said(speaking):
    assert any("optional or extra keys" in note for note in ask(speaking("hermes"), tools=STRICT).notes)
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "x"}}}},
    }
    notes = ask(speaking("qwen-xml"), tools=[tool], tool_choice="required").notes
    assert [note.partition(":")[0] for note in notes] == ["tools[0].function.parameters.properties.a"]
    notes = ask(speaking("hermes"), structured_outputs={"json": PERSON, "disable_any_whitespace": True}).notes
    assert [note.partition(":")[0] for note in notes] == ["structured_outputs.disable_any_whitespace"]


@pytest.mark.parametrize(
    ("form", "fields", "key"),
    [
        ("auto", {"tools": TOOLS, "tool_choice": "required"}, "structural_tag"),
        ("auto", {"response_format": AS_PERSON}, "json"),
        ("auto", {"response_format": AS_PERSON, "chat_template_kwargs": {"opened": True}}, "structural_tag"),
        ("auto", {"structured_outputs": {"regex": "a+"}}, "regex"),
        (
            "auto",
            {"structured_outputs": {"grammar": 'start: "a"'}, "chat_template_kwargs": {"opened": True}},
            "grammar",
        ),
        ("json_schema", {"tools": TOOLS, "tool_choice": "required"}, "json"),
        ("llguidance", {"response_format": AS_PERSON}, "grammar"),
    ],
)
def test_the_form_that_goes_to_an_engine(speaking, form, fields, key):
    front = speaking("hermes", constraint_format=form)
    assert list(front.generate_request(ask(front, **fields)).sampling_params["structured_outputs"]) == [key]


def test_a_callers_own_tag_waits_for_the_end_of_the_reasoning(speaking):
    front, tag = speaking("hermes"), '{"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}'
    for outputs, has_ended in [({"structural_tag": tag}, None), ({"regex": "a"}, True)]:
        prompt = ask(front, structured_outputs=outputs, chat_template_kwargs={"opened": True})
        assert front.generate_request(prompt).reasoning_ended is has_ended


def test_a_model_without_a_format_gets_the_plain_schema(load):
    front = load(
        "{{ tools | tojson }}{{ messages | tojson }}".replace("messages | tojson", "messages | join('', 'content')")
    )
    prompt = ask(front, tools=TOOLS, tool_choice="required")
    assert front.generate_request(prompt).sampling_params["structured_outputs"] == {
        "json": prompt.constraint.json_schema
    }
    array = json.dumps([{"name": name, "parameters": arguments} for name, arguments in CALLS])
    assert jsonschema.Draft202012Validator(prompt.constraint.json_schema).is_valid(json.loads(array))


def prefilled(text, **fields):
    return {"messages": [user("hi"), assistant(text)], "continue_final_message": True, **fields}


@pytest.mark.parametrize("text", ["Here it is [1]: ", "<think>\nmaybe {a\n</think>\n\nSo: "])
def test_a_constraint_starts_where_a_prefill_ends(speaking, accepts, text):
    assert accepts(speaking("hermes"), '{"age": 1}', **prefilled(text, response_format=AS_PERSON))


def test_a_lark_grammar_is_never_sent_as_a_structural_tag(speaking):
    front = speaking("hermes", constraint_format="structural_tag")
    with pytest.raises(RequestError, match="Send EBNF"):
        front.generate_request(ask(front, structured_outputs={"grammar": 'start: "a"'}))


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "tools[2].function.name"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "dict"}}}], "tool_choice": "required"},
            "tools[0].function.parameters.type",
        ),
        (answering({"type": "nope"}), "response_format.json_schema.schema.type"),
        (answering({"properties": {"a": 5}}), "response_format.json_schema.schema.properties.a"),
        (answering({"items": {"$ref": "#/$defs/gone"}}), "response_format.json_schema.schema.items.$ref"),
        (answering({"pattern": "(a"}), "response_format.json_schema.schema.pattern"),
        (answering({"minLength": -1}), "response_format.json_schema.schema.minLength"),
        (answering("text"), "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"structured_outputs": {"regex": "[a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json_schema": PERSON}}, "structured_outputs"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        (prefilled('{"age":', response_format=AS_PERSON), "continue_final_message"),
        (prefilled('<tool_call>\n{"name"', tools=TOOLS, tool_choice="required"), "continue_final_message"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a"}, "response_format": AS_PERSON}, "structured_outputs"),
    ],
)
def test_invalid_or_impossible(speaking, fields, param):
    with pytest.raises(RequestError) as caught:
        ask(speaking("hermes"), **fields)
    assert caught.value.param == param
