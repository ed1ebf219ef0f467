"""What a corpus template writes for a call, as a stand-in for what its model would generate."""

import json
import os
import re
from functools import lru_cache

from tests.models import assistant, reference_text, user
from tests.replies import load_with_tokens
from tests.wide import corpus

CALL_TEMPLATES = (
    [row["file"] for row in corpus.rows("templates/INDEX.jsonl") if row["tools_dict_args"] == "ok"]
    if corpus.IS_SET
    else []
)
_MARKUP = re.compile(
    r"<[|｜][^<>\s{}]{1,40}>|<[^<>\s{}]{1,40}[|｜]>|</?(?:think|tool_calls?|arg_key|arg_value)>|\[/?[A-Z_]{3,20}\]"
)


def load(name, folder):
    source = corpus.template(name)
    return load_with_tokens(folder, source, sorted(set(_MARKUP.findall(source))), allow_dropped_content=True)


def bfcl():
    """Each case: the tools, and the calls as (name, arguments)."""
    for row in corpus.rows("schemas/bfcl-calls.jsonl"):
        functions = [call["function"] for call in row["messages"][-1]["tool_calls"]]
        yield row["tools"], [(it["name"], json.loads(it["arguments"])) for it in functions]


@lru_cache(maxsize=1)
def _reasoning_markers(front):
    return front.info()["replies"]["reasoning_markers"]


def generation(front, tools, calls):
    """The prompt, and the rest of transformers' render once the calls are appended. None if the template refuses."""
    source = front.chat_templates["default"]
    for ids in ("call{index:05}", "functions.{name}:{index}"):
        sent = [
            {
                "id": ids.format(name=name, index=index),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for index, (name, arguments) in enumerate(calls)
        ]
        try:
            options = {"tools": tools, "add_generation_prompt": False, "eos_token": "</s>"}
            text = reference_text(source, [user("Go on."), assistant("", tool_calls=sent)], **options).rpartition(
                "Go on."
            )[2]
        except Exception:
            return None
        if calls[0][0] in text:
            break
    prompt = front.chat({"messages": [user("Go on.")], "tools": tools})
    asked = prompt.text.rpartition("Go on.")[2]
    shared = os.path.commonprefix([re.findall(r"<[^<>]*>|\S", it) for it in (asked, text)])  # noqa: RUF071
    reply = re.sub("^" + r"\s*".join(["", *map(re.escape, shared)]), "", text)
    reply = reply.lstrip() if asked[-1:].isspace() else reply
    markers = _reasoning_markers(front)
    if markers and asked.rstrip().endswith(markers[0].strip()) and markers[1] not in reply:
        reply = markers[1] + reply  # the prompt opens reasoning, which a past turn does not show
    return prompt, reply.partition("</s>")[0]
