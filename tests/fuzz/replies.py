"""The reply parser, and the state that a client hands back."""

import json
from contextlib import suppress

from foreword import RequestError
from foreword.protocol.responses import to_json
from foreword.reply.events import CallEnd, collect
from tests.formats import REPLIES, TOOLS
from tests.fuzz.drawing import cut, spoiled
from tests.fuzz.fronts import speaking
from tests.models import user
from tests.replies import ids_of, read, spelled
from tests.test_parser import as_streamed

_PIECES = [*"{}[]()<>\"'\\,:=/ \n-.0é🦩", "\\u", "\\ud83d", "\\x", "\\N{", "1e999", "NaN", "null", "None", "'''", "<think>", "</think>"]  # fmt: skip
_FIELDS = [
    {},
    {"tool_choice": "required"},
    {"tool_choice": "none"},
    {"tool_choice": {"type": "function", "function": {"name": "run"}}},
    {"parallel_tool_calls": False},
    {"stop": ["é\\", "count", "\n\n"]},
    {"stop": "🙂", "include_stop_str_in_output": True, "min_tokens": 9},
    {"skip_special_tokens": False, "include_reasoning": False},
    {"chat_template_kwargs": {"opened": True}},
]
_STATE_WORDS = "call mode buffer waiting partial finish reasoning content tagged value held written \" ' \ud800".split()


def _generation(rng):
    """A good reply with a few faults."""
    name = rng.choice([*REPLIES])
    front = speaking(name)
    good = ids_of(
        front, rng.choice(["", "Hi\n", "<think>\nhm\n</think>\n\n"]) + REPLIES[name] + rng.choice(["", " bye"])
    )
    ids = good.copy()
    for _ in range(rng.randrange(5)):
        at, start, piece = rng.randrange(len(ids) + 1), rng.randrange(len(good)), rng.choice(_PIECES)
        some_id = rng.randrange(front.tokenizer.vocab_size)
        new = rng.choice([[], ids_of(front, piece), spelled(front, piece), good[start : start + 9], [some_id]])
        ids[at : at + rng.choice([0, 0, 1, 2, 9, 999])] = new
    ids += rng.choice([(), front.eos_token_ids[:1]])
    return front, front.chat({"messages": [user("hi")], "tools": TOOLS, **rng.choice(_FIELDS)}), ids


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def _reasoning_tokens(front, prompt, batches):
    reply = front.reply(prompt)
    for batch in batches:
        reply.feed(batch)
    reply.finish()
    return reply.reasoning_token_count


def check_parser(rng):
    """A reply is the same however it is cut or resumed, and a finished call has a JSON object."""
    front, prompt, ids = _generation(rng)
    reason, hold = rng.choice(["stop", "length"]), rng.choice([0, 20, 128])
    whole = read(front, prompt, [ids], reason, hold=hold)
    to_json(whole)
    for call in collect(whole).tool_calls:
        assert type(json.loads(call.arguments, parse_constant=_not_json)) is dict
    for resume in (False, True):
        events = read(front, prompt, cut(rng, ids), reason, resume, hold=hold)
        assert as_streamed(events) == as_streamed(whole), front.decode(ids)
    assert _reasoning_tokens(front, prompt, cut(rng, ids)) == _reasoning_tokens(front, prompt, [ids]), front.decode(ids)
    if "</s>" in repr(collect(whole)) and not prompt.request.min_tokens:
        assert "</s>" in front.decode(ids[:-1]), front.decode(ids)
    return "calls" if any(type(it) is CallEnd for it in whole) else "text"


def check_state(rng):
    """A changed state is refused, or leads to events that can be sent."""
    front, prompt, ids = _generation(rng)
    middle, hold = rng.randrange(len(ids) + 1), rng.choice([0, 128])
    reply = front.reply(prompt, hold=hold)
    reply.feed(ids[:middle])
    state = json.loads(reply.state())
    for _ in range(1 + rng.randrange(2)):
        state = spoiled(rng, state, _STATE_WORDS)
    with suppress(RequestError):
        reply = front.reply(prompt, state=json.dumps(state), hold=hold)
        to_json([reply.feed(ids[middle:]), reply.state(), reply.finish()])
        return "taken"
    return "refused"
