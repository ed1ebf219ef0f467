"""canitoolcall's fixtures, streamed through derender and gathered as an OpenAI client would.

A fixture's own token ids are used where the corpus has a tokenizer that decodes them to its text. Otherwise its text is
encoded with a small byte-level tokenizer that has the family's markers as added tokens. Each model gets the corpus's
template for it, from which the format is chosen as for any model; the format is named only where there is none.
"""

from collections import Counter
from functools import cache

from canitoolcall import checks, chunking
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, Status, StreamAccumulator

from foreword import Frontend
from foreword.protocol.responses import to_json
from tests.models import user
from tests.replies import ids_of, load_with_tokens
from tests.wide import corpus

pytestmark = corpus.needs_corpus
# For each model: its template, and the corpus's tokenizer if it has that one.
MODELS = {
    "DeepSeek-V3-0324": ("vllm-deepseekv3", "deepseek-v3"),
    "DeepSeek-V3.1": ("deepseek-ai-DeepSeek-V3.1", "deepseek-v4"),
    "DeepSeek-V3.2": ("deepseek-ai-DeepSeek-V3.2", "deepseek-v4"),
    "DeepSeek-V4-Flash": ("deepseek-ai-DeepSeek-V4", "deepseek-v4"),
    "DeepSeek-V4.1-Flash": ("deepseek-ai-DeepSeek-V4", "deepseek-v4"),
    "gemma-4-31B-it": ("google-gemma-4-31B-it", None),
    "GLM-4.5": ("zai-org-GLM-4-MoE", None),
    "GLM-4.7": ("zai-org-GLM-4.7-Flash", None),
    "GLM-5.3": ("zai-org-GLM-5.3", None),
    "gpt-oss-20b": ("openai-gpt-oss", "gpt-oss"),
    "Kimi-K3": ("moonshotai-Kimi-K3", None),
    "Kimi-K2.6": ("moonshotai-Kimi-K2.5", None),
    "Kimi-K2-Instruct-0905": ("moonshotai-Kimi-K2", None),
    "Llama-3.3-70B-Instruct": ("meta-llama-Llama-3.1-8B-Instruct", "llama-3.1"),
    "Llama-4-Scout-17B-16E-Instruct": ("vllm-llama4_pythonic", None),
    "Magistral-Small-2509": ("mistralai-mistral-common-v13_image_think", None),
    "Magistral-Small-2506": ("mistralai-mistral-common-v11", None),
    "Ministral-3-14B-Instruct-2512": ("mistralai-mistral-common-v13", None),
    "Ministral-3-14B-Reasoning-2512": ("mistralai-Ministral-3-14B-Reasoning-2512", None),
    "Mistral-7B-Instruct-v0.3": ("mistralai-Mistral-7B-Instruct-v0.3", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistralai-Mistral-Small-3.2-24B-Instruct-2506", None),
    "Devstral-Small-2507": ("unsloth-mistral-Devstral-Small-2507", None),
    "Qwen3-0.6B": ("Qwen-Qwen3-0.6B", "qwen3"),
    "Qwen3-4B-Thinking-2507": ("Qwen-Qwen3-Next-80B-A3B-Thinking", "qwen3"),
    "Qwen3-4B-Instruct-2507": ("Qwen-Qwen3-Instruct-2507", "qwen3"),
    "Qwen3.8-27B": ("Qwen-Qwen3.8-27B", "qwen3.8"),
    "Qwen3.5-9B": ("Qwen-Qwen3.5-4B", "qwen3.8"),
    "Qwen3-Coder-30B-A3B-Instruct": ("Qwen-Qwen3-Coder", "qwen3"),
    "Qwen3-Coder-Next": ("Qwen-Qwen3-Coder", "qwen3"),
}
NAMED_FORMATS = {"DeepSeek-V4.1-Flash": "deepseek-v4.1"}
_CUT_TEXT = "We return a cut-off call's text as content; the fixture expects it to vanish."
_SPACE = "We keep a space before a call, as other fixtures demand."
_UNCLOSED = "A value lacks its closing tag, and we do not guess where it ends."
MISSES = {
    **{f"{it}truncated-second-parallel-call": _CUT_TEXT for it in ("qwen3-hermes/", "gemma4/")},
    **{f"deepseek/{it}-truncated-second-parallel-call": _CUT_TEXT for it in ("v32", "v4", "v41")},
    "gpt-oss/harmony-truncated-in-header": _CUT_TEXT,
    "qwen3-hermes/sglang-text-before-call-with-space": _SPACE,
    "gemma4/vllm-text-before-call": _SPACE,
    "glm/glm45-vllm-newline-format-content-before": _SPACE,
    "qwen3-xml/vllm-coder-missing-close-parameter": _UNCLOSED,
    "qwen3-xml/bug-missing-close-parameter-before-function": _UNCLOSED,
    "glm/glm47-missing-last-close-arg-value": _UNCLOSED,
    "kimi/k2i-vllm-noise-between-markers": "We keep text between markers as content.",
    "gpt-oss/llamacpp-builtin-python-recipient": "We keep a message to a built-in tool as content.",
    "llama/l4-truncated-missing-close-bracket": "We return the whole call that stands before the cut-off one.",
}


def gathered(deltas):
    accumulator = StreamAccumulator()
    for delta in deltas:
        accumulator.add_openai_delta(delta)
    return accumulator.result()


def observe(front, fixture, family, ids):
    default = next(it for it in family.reference_models if it.repo == fixture.models[0]).default_generation_prompt
    common = {
        "chat_request": {"messages": [user("hi")], "tools": list(fixture.tools) or None},
        "prompt_token_ids": ids_of(front, fixture.generation_prompt or default),
    }
    reason = "length" if "truncated" in fixture.tags else "stop"

    def stream(batches):
        state = None
        for batch, finish in [*((batch, None) for batch in batches), ([], reason)]:
            chunk = {"choices": [{"token_ids": batch, "finish_reason": finish}]}
            answer = front.derender_chat(
                to_json({**common, "stream": True, "generate_chunk": chunk, "stream_state": state})
            )
            state = answer["stream_state"]
            yield from (choice["delta"] for choice in answer["chunk"]["choices"])

    generated = {"choices": [{"token_ids": ids, "finish_reason": reason}]}
    message = front.derender_chat({**common, "generate_response": generated})["choices"][0]["message"]
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
    added = {token.id for token in front.tokenizer.added.values()}
    streams = {it.id: gathered(stream(chunking.split(ids, it, added))) for it in chunking.DEFAULT_STRATEGIES}
    return Observation(gathered([message | {"tool_calls": calls}]), streams)


def test_at_least_95_percent_pass_strictly(tmp_path):
    families = load_families()

    @cache
    def load(model, family):
        template, tokenizer = MODELS[model]
        source, options = corpus.template(f"{template}.jinja"), {"call_format": NAMED_FORMATS.get(model)}
        if tokenizer:
            return Frontend.load(corpus.CORPUS / "models" / tokenizer, chat_template=source, **options)
        markers = [
            it
            for it in families[family].markers
            if "think>" not in it or model == "Magistral-Small-2506" or it in source
        ]
        markers = [it for it in markers if "THINK" not in it or it in source]
        return load_with_tokens(tmp_path / model, source, markers, **options)

    fed, misses = Counter(), {}
    fixtures = sorted(load_fixtures(), key=lambda it: it.models[0])
    for fixture in fixtures:
        model = fixture.models[0].partition("/")[2]
        front, ids = load(model, fixture.family), list(fixture.output_token_ids)
        has_own_ids = bool(MODELS[model][1]) and max(ids) < front.vocab_size and front.decode(ids) == fixture.raw_output
        fed["own ids" if has_own_ids else "encoded"] += 1
        observation = observe(
            front, fixture, families[fixture.family], ids if has_own_ids else ids_of(front, fixture.raw_output)
        )
        rows = checks.run_checks(fixture, families[fixture.family], observation)
        if checks.case_status(rows) != Status.PASS:
            misses[fixture.id] = next(
                f"{row.check} {row.strategy}: {row.detail}" for row in rows if row.status != Status.PASS
            )
    print(
        fed,
        f"{len(fixtures) - len(misses)} of {len(fixtures)} pass",
        *(f"{id} {why}" for id, why in misses.items()),
        sep="\n",
    )
    assert len(fixtures) == 469
    assert len(misses) <= 0.05 * len(fixtures)
    assert misses.keys() == MISSES.keys()
