"""A small model for each format, with a reply in its syntax. The replies follow the publishers' templates."""

import json
import re

from tests.replies import load_with_tokens

CODE = "  if a < b:\n\tprint(\"é\\n\", '🙂')\n"
ARGUMENTS = {"code": CODE, "count": 3, "flags": [True, None], "id": "42", "more": {"x": 1.5}}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"$ref": "#/$defs/Count"},
        "flags": {"type": "array"},
        "id": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "more": {"type": "object", "properties": {"x": {"type": "number"}}},
    },
    "required": ["code", "count"],
    "$defs": {"Count": {"type": "integer", "minimum": 0}},
}
TOOLS = [
    {"type": "function", "function": {"name": "run", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("run", ARGUMENTS), ("now", {})]
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_RAW = {key: value if isinstance(value, str) else json.dumps(value) for key, value in ARGUMENTS.items()}
_TYPES = {"code": "string", "count": "number", "flags": "array", "id": "string", "more": "object"}
_M = "]<]minimax[>["


def _tags(form):
    return "".join(
        form.format(k=key, v=value, t=_TYPES[key], s=json.dumps(_TYPES[key] == "string")) for key, value in _RAW.items()
    )


REPLIES = {
    "hermes": f'<tool_call>\n{{"name": "run", "arguments": {_JSON}}}\n</tool_call>\n<tool_call>\n{{"name": "now", "arguments": {{}}}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=run>\n" + _tags("<parameter={k}>\n{v}\n</parameter>\n") + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "llama-json": f'{{"name": "run", "parameters": {_JSON}}}; {{"name": "now", "parameters": {{}}}}',
    "pythonic": "[run(" + ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items()) + "), now()]",
    "mistral": f"[TOOL_CALLS]run[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral-v3": f'[TOOL_CALLS][{{"name": "run", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    "deepseek-v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>run\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{{}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="run">\n' + _tags('<｜DSML｜parameter name="{k}" string="{s}">{v}</｜DSML｜parameter>\n') + '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    "glm-4.7": "<tool_call>run" + _tags("<arg_key>{k}</arg_key><arg_value>{v}</arg_value>") + "</tool_call><tool_call>now</tool_call>",
    "kimi-k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{{}}<|tool_call_end|><|tool_calls_section_end|>",
    "kimi-k3": '<|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="run" index="1"<|sep|>' + _tags('<|open|>argument key="{k}" type="{t}"<|sep|>{v}<|close|>argument<|sep|>') + '<|close|>call<|sep|><|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    "minimax-m2": '<minimax:tool_call>\n<invoke name="run">\n' + _tags('<parameter name="{k}">{v}</parameter>\n') + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "minimax-m3": f'{_M}<tool_call>\n{_M}<invoke name="run">{_M}<code>{CODE}{_M}</code>{_M}<count>3{_M}</count>{_M}<flags>{_M}<item>true{_M}</item>{_M}<item>null{_M}</item>{_M}</flags>{_M}<id>42{_M}</id>{_M}<more>{_M}<x>1.5{_M}</x>{_M}</more>{_M}</invoke>\n{_M}<invoke name="now">{_M}</invoke>\n{_M}</tool_call>',
    "gemma-4": f'<|tool_call>call:run{{code:<|"|>{CODE}<|"|>,count:3,flags:[true,null],id:<|"|>42<|"|>,more:{{x:1.5}}}}<tool_call|><|tool_call>call:now{{}}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{_JSON}<|end|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{{}}",
}  # fmt: skip
_TOKEN = re.compile(r"<[|｜](?!DSML)[^<>]+>|<\w+\|>|</?(?:tool_call|arg_\w+|minimax:tool_call)>|｜DSML｜|\[[A-Z_]+\]")
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ '<think>' if opened }}{{ '<think></think>' if closed }}{% endif %}"
)


def load_format(name, folder, **options):
    tokens = sorted({*_TOKEN.findall(REPLIES[name]), "<think>", "</think>"})
    return load_with_tokens(folder, TEMPLATE, tokens, ["<|turn|>"], call_format=name, **options)
