"""Real grammar engines on the corpus's schemas and calls."""

import json
from collections import Counter

import jsonschema
import llguidance
import pytest

from foreword import Frontend
from tests.grammars import llguidance_accepts, xgrammar_accepts
from tests.models import user
from tests.wide import calls, corpus

pytestmark = corpus.needs_corpus
FAMILIES = """Qwen-Qwen3-0.6B Qwen-Qwen3.8-27B meta-llama-Llama-3.1-8B-Instruct mistralai-mistral-common-v13
deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V4 zai-org-GLM-4.7-Flash zai-org-GLM-4-MoE moonshotai-Kimi-K2
MiniMaxAI-MiniMax-M2 google-gemma-4-31B-it openai-gpt-oss LiquidAI-LFM2.5-VL""".split()


def bare_verdicts(front, schema, texts):
    """What each engine says of the schema by itself, or None if it cannot take it."""
    import xgrammar  # only the wide tests install it
    from xgrammar.testing import _is_grammar_accept_string

    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
    if not llguidance.LLMatcher.validate_grammar(grammar):
        yield "llguidance", [llguidance_accepts(front, grammar, text) for text in texts]
    try:
        compiled = xgrammar.Grammar.from_json_schema(json.dumps(schema))
    except RuntimeError:
        return
    yield "xgrammar", [_is_grammar_accept_string(compiled, text) for text in texts]


def test_schemas_keep_their_meaning_when_wrapped():
    """No valid schema is refused, and an engine judges no instance worse in our wrapping than by the bare schema."""
    front = Frontend.load(corpus.CORPUS / "models/qwen3", max_model_len=10**6)
    tally, worse = Counter(), []
    for row in corpus.rows("schemas/jsonschemabench.jsonl"):
        request = {"messages": [user("hi")], "structured_outputs": {"json": row["schema"]}}
        constraint = front.chat(request).constraint
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in row["tests"]]
        tally["llguidance compiles"] += not llguidance.LLMatcher.validate_grammar(constraint.llguidance)
        for engine, verdicts in bare_verdicts(front, row["schema"], texts):
            for text, test, bare in zip(texts, row["tests"], verdicts, strict=True):
                reply = f"<think>hm</think>\n{text}"
                if engine == "xgrammar":
                    ours = xgrammar_accepts(constraint.structural_tag, reply)
                else:
                    ours = llguidance_accepts(front, constraint.llguidance, reply)
                tally[
                    engine, "valid" if test["valid"] else "invalid", "right" if ours == test["valid"] else "wrong"
                ] += 1
                if ours != test["valid"] and bare == test["valid"]:
                    worse.append((engine, row["id"], test["valid"]))
    print(*sorted(tally.items(), key=str), sep="\n")
    assert worse == []


def in_schema_order(value, schema):
    """Grammars fix the order of keys."""
    if isinstance(value, list):
        return [in_schema_order(item, schema.get("items", {})) for item in value]
    if isinstance(value, dict) and schema.get("properties"):
        return {key: in_schema_order(value[key], inner) for key, inner in schema["properties"].items() if key in value}
    return value


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_as_the_template_writes_them(name, tmp_path):
    front, judged = calls.load(f"{name}.jinja", tmp_path), 0
    ending = front._answers.format(front.chat({"messages": [user("hi")]}).request).ignored
    for tools, made in list(calls.bfcl())[::3]:
        tool, arguments = made[0]
        schema = next(it["function"]["parameters"] for it in tools if it["function"]["name"] == tool)
        arguments = in_schema_order(arguments, schema)
        if not jsonschema.Draft202012Validator(schema).is_valid(arguments) or not schema.get("required"):
            continue
        constraint = front.chat({"messages": [user("Go on.")], "tools": tools, "tool_choice": "required"}).constraint
        lacking = {key: value for key, value in arguments.items() if key != schema["required"][0]}
        for call, is_valid in [((tool, arguments), True), ((tool, lacking), False), (("other", arguments), False)]:
            text = calls.generation(front, tools, [call])[1]
            for token in ending:
                text = text.rstrip().removesuffix(token)
            assert llguidance_accepts(front, constraint.llguidance, text) == is_valid, text
            assert xgrammar_accepts(constraint.structural_tag, text) == is_valid, text
        judged += 1
    assert judged > 50
