"""Extension over every tau-bench run, and on every corpus template."""

from itertools import pairwise

import pytest
import tokenizers

from foreword import Frontend, RequestError
from tests.models import WEATHER, assistant, call, result, system, user
from tests.wide import corpus
from tests.wide.test_masks import edges, load_marked

pytestmark = corpus.needs_corpus


def replay(front, messages, tools, *, as_last=False):
    """Yields each extended prompt, the ids that it must begin with, and a fresh render of the same conversation.

    With `as_last`, a reply is sampled as the template writes a last turn, which is how a model does.
    """
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    prompt = front.chat({"messages": messages[: replies[0]], "tools": tools})
    for at, following in pairwise(replies):
        fresh = front.chat({"messages": messages[:following], "tools": tools})
        source = fresh
        if as_last:
            source = front.chat({"messages": messages[: at + 1], "tools": tools, "add_generation_prompt": False})
        sampled = source.token_ids[slice(*edges(source)[-1])].tolist()
        prefix = [*prompt.token_ids.tolist(), *sampled]
        prompt = front.extend(prompt, sampled, messages[at + 1 : following])
        yield prompt, prefix, fresh


# Qwen3 gives only its last turn an empty think block; gpt-oss drops text beside old calls and rewrites <|return|>.
@pytest.mark.parametrize(
    ("model", "is_stable"), [("qwen3", False), ("llama-3.1", True), ("deepseek-v4", True), ("gpt-oss", False)]
)
def test_extension_never_breaks_the_prefix(model, is_stable):
    folder, turns = corpus.CORPUS / "models" / model, 0
    front, oracle = (
        Frontend.load(folder, max_model_len=10**6),
        tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    runs = corpus.rows("conversations/tau-bench-airline.jsonl")
    for run in runs:
        for prompt, prefix, fresh in replay(front, run["messages"], run["tools"], as_last=True):
            ids, expected = prompt.token_ids.tolist(), fresh.token_ids.tolist()
            assert ids[: len(prefix)] == prefix
            assert ids[len(prefix) :] == expected[edges(fresh)[-1][1] :]
            assert ids == expected or not is_stable
            turns += 1
        assert oracle.decode(ids, skip_special_tokens=False) == prompt.text
    assert len(runs) >= 99 and turns > 1000


def test_every_template_joins_as_it_renders(tmp_path):
    def exchange(id):
        return assistant("", tool_calls=[call('{"z": "x"}', id=id)]), result("r", id)

    chat = [user("a"), assistant("b"), user("c"), assistant("d"), user("e"), assistant("f")]
    agent = [system("s"), user("a"), *exchange("first0001"), *exchange("second002"), *chat[1:]]
    joined, refused = 0, set()
    for name in corpus.TEMPLATE_NAMES:
        front = load_marked(corpus.template(name), tmp_path)[0]
        for messages, tools in ((chat, None), (agent, [WEATHER])):
            try:
                edges(front.chat({"messages": messages, "tools": tools}))
            except RequestError:
                continue
            try:
                for prompt, prefix, fresh in replay(front, messages, tools):
                    assert prompt.token_ids.tolist() == prefix + fresh.token_ids[edges(fresh)[-1][1] :].tolist(), name
                joined += 1
            except RequestError as error:
                assert error.code == "no_joint", name
                assert None in front.info()["extension"].values(), name
                refused.add(name)
    print(joined, sorted(refused))
    assert joined > 330 and len(refused) < 10
