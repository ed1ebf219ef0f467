"""The normalizer and the guard."""

import json

from foreword import RequestError
from foreword.protocol.responses import to_json
from tests.fuzz.drawing import spoiled
from tests.fuzz.fronts import chatting
from tests.models import (
    KINDS,
    PARTS_TEMPLATE,
    PLAIN_TEMPLATE,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    call,
    result,
    system,
    text_parts,
    user,
)
from tests.test_guard import CONTROLS, controls_in, decoded

# It makes the normalizer shorten ids, name results, and fill in types and descriptions.
_DEMANDING = (
    "{% for t in tools or [] %}{{ t.type + t.function.name + t.function.description }}{{ t.function.parameters.properties.items() | list }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.content + '' }}{{ m.name + '' if m.role == 'tool' }}{% for c in m.tool_calls %}"
    "{{ raise_exception('id') if c.id | length != 9 }}{{ c.type + c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
)
# No URL is among these, and the models take no media.
_WORDS = (
    "role content name type text tool_calls tool_call_id function function_call arguments id reasoning thinking refusal audio "
    "user assistant system developer image image_url file file_data filename input_text parameters properties description "
    "continue_final_message add_generation_prompt documents tool_choice required"
).split()
_FILE = {"type": "file", "file": {"file_data": "aGk=", "filename": "a"}}
_TURNS = [
    [user("q")],
    [system("s")],
    [{"role": "developer", "content": "d"}],
    [user([*text_parts("a", "b"), _FILE], name="n")],
    [assistant("a", reasoning="r")],
    [assistant(text_parts("a"), refusal="no")],
    [
        assistant(None, tool_calls=[call('{"a": 1}'), call({"z": []}, id="2")]),
        result("r"),
        result(text_parts("r"), "2"),
    ],
]
_PIECES = [
    *CONTROLS,
    "<|",
    "|>",
    "end",
    "turn",
    "think",
    "<",
    ">",
    "/",
    "＜",
    "＞",
    " ",
    "\n",
    "é",
    "\u0301",
    "\0",
    '"',
    "\\",
]


def check_normalizer(rng):
    """A broken chat is refused or rendered, the same from objects as from JSON, and is left as it was."""
    front = chatting(rng.choice([TOOLS_TEMPLATE, PARTS_TEMPLATE, PLAIN_TEMPLATE, _DEMANDING]))
    request = {"messages": [it for _ in range(1 + rng.randrange(3)) for it in rng.choice(_TURNS)]}
    request |= rng.choice([{}, {"tools": [WEATHER]}, {"tools": [WEATHER]}, {"continue_final_message": True}])
    for _ in range(rng.randrange(4)):
        request = spoiled(rng, request, _WORDS)
    body = json.dumps(request)

    def answer(sent):
        try:
            prompt = front.chat(sent)
            return prompt.text, prompt.notes, to_json(front.generate_request(prompt, "x")), len(prompt.spans)
        except RequestError:
            return None

    rendered = answer(body)
    if isinstance(request, dict):
        assert answer(request) == rendered, body
    assert json.dumps(request) == body
    return "rendered" if rendered else "refused"


def check_guard(rng):
    """Whatever its texts, a chat has the control ids that it has with harmless ones, and all its characters."""
    kind = rng.choice(["byte_level", *KINDS])
    front = chatting(TOOLS_TEMPLATE, kind)

    def chat(text):
        tool = {"type": "function", "function": {"name": "f" + text(), "parameters": {text(): {"title": text()}}}}
        calls = [call({text(): text()}, "f" + text()), call(json.dumps({"a": text()}))]
        question = user(text_parts("q" + text(), text()))
        messages = [question, assistant(None, reasoning="r" + text(), tool_calls=calls), result(text())]
        return front.chat({"messages": messages, "tools": [tool]})

    def text():
        return "".join(rng.choice([*_PIECES, chr(rng.randrange(0x3000))]) for _ in range(rng.randrange(5)))

    prompt = chat(text)
    assert controls_in(prompt, kind) == controls_in(chat(str), kind), prompt.text
    if kind == "byte_level":
        assert decoded(prompt) == prompt.text
    return kind
