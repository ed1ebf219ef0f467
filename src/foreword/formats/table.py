"""Known formats. One is needed here only to name it, or to say what a template's own render cannot show."""

from dataclasses import replace

from foreword.formats.syntax import CallSyntax, ReplyFormat, Thinking

THINK = Thinking("<think>", "</think>")
_BRACKET_THINK = Thinking("[THINK]", "[/THINK]")
_GEMMA_THINK = Thinking("<|channel>thought", "<channel|>")
_KIMI_THINK = Thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>")
_HARMONY_THINK = Thinking("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
THINKINGS = (
    THINK,
    _BRACKET_THINK,
    _GEMMA_THINK,
    _KIMI_THINK,
    _HARMONY_THINK,
    Thinking("◁think▷", "◁/think▷"),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Thinking(" to=self<|message|>", "<|eom|>", "<|start|>assistant"),
)

# What a model writes under the plain JSON schema for `tool_choice: "required"`.
PLAIN_ARRAY = CallSyntax('{"name": "{name}", "parameters": ', "}", opener="[", separator=", ", closer="]")

_QWEN_XML = CallSyntax(
    "<tool_call>\n<function={name}>\n",
    "</function>\n</tool_call>",
    "tagged",
    separator="\n",
    parameter="<parameter={key}>\n{value}\n</parameter>\n",
)
_GLM = CallSyntax(
    "<tool_call>{name}", "</tool_call>", "tagged", parameter="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
)
_LLAMA = CallSyntax('{"name": "{name}", "parameters": ', "}", separator="; ", parallel=False)
_PYTHONIC = CallSyntax("{name}", "", "keywords", opener="[", separator=", ", closer="]")
_MISTRAL = CallSyntax("[TOOL_CALLS]{name}[ARGS]")
_MISTRAL_WITH_ID = CallSyntax("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")
_DEEPSEEK = CallSyntax(
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
_KIMI = CallSyntax(
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    id="functions.{name}:{index}",
)
_HARMONY = CallSyntax("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", parallel=False)
_M3 = "]<]minimax[>["


def _dsml(name: str, section: str, space: str = "") -> ReplyFormat:
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    syntax = CallSyntax(
        start + 'invoke name="{name}">\n',
        end + "invoke>\n",
        "tagged",
        opener=f"{start}{section}>\n",
        closer=f"{end}{section}>",
        parameter=start + 'parameter name="{key}" string="{type}">{value}' + end + "parameter>\n",
        type_names=(("string", "true"), ("", "false")),
    )
    return ReplyFormat(name, (syntax, replace(syntax, head=start + 'invoke name="{name}"', tail="/>")), THINK)


_ENTRIES = (
    ReplyFormat(
        "hermes", (CallSyntax('<tool_call>\n{"name": "{name}", "arguments": ', "}\n</tool_call>", separator="\n"),)
    ),
    ReplyFormat("qwen-xml", (_QWEN_XML, replace(_QWEN_XML, head="<function={name}>\n")), calls_end_thinking=True),
    ReplyFormat(
        "llama-json",
        tuple(
            replace(_LLAMA, opener=opener, head=_LLAMA.head.replace("parameters", key), is_usual=key == "parameters")
            for key in ("parameters", "arguments")
            for opener in ("", "<|python_tag|>")
        ),
        ignored=("<|eom_id|>",),
    ),
    ReplyFormat(
        "pythonic",
        (_PYTHONIC, replace(_PYTHONIC, opener="<|python_start|>[", closer="]<|python_end|>")),
        ignored=("<|eom|>", "<|eom_id|>"),
    ),
    ReplyFormat("mistral", (_MISTRAL, _MISTRAL_WITH_ID)),
    ReplyFormat("mistral-v11", (_MISTRAL_WITH_ID, _MISTRAL)),
    ReplyFormat(
        "mistral-v3",
        (CallSyntax('{"name": "{name}", "arguments": ', "}", opener="[TOOL_CALLS][", separator=", ", closer="]"),),
    ),
    ReplyFormat(
        "deepseek-v3",
        (
            replace(
                _DEEPSEEK,
                head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
                tail="\n```<｜tool▁call▁end｜>",
                separator="\n",
            ),
        ),
    ),
    ReplyFormat("deepseek-v3.1", (_DEEPSEEK,)),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", " "),
    ReplyFormat(
        "glm-4.5",
        (
            replace(
                _GLM,
                head="<tool_call>{name}\n",
                parameter="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
                separator="\n",
            ),
        ),
    ),
    ReplyFormat("glm-4.7", (_GLM,)),
    ReplyFormat("kimi-k2", (_KIMI, replace(_KIMI, head=_KIMI.head.replace("functions.", ""))), calls_end_thinking=True),
    ReplyFormat(
        "kimi-k3",
        (
            CallSyntax(
                '<|open|>call tool="{name}" index="{index}"<|sep|>',
                "<|close|>call<|sep|>",
                "tagged",
                opener="<|open|>tools<|sep|>",
                closer="<|close|>tools<|sep|>",
                parameter='<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
                type_names=(*((it, it) for it in ("string", "boolean", "null", "object", "array")), ("", "number")),
            ),
        ),
        _KIMI_THINK,
        answer_openers=("<|open|>response<|sep|>",),
        answer_closer="<|close|>response<|sep|>",
        ignored=("<|close|>message<|sep|>",),
    ),
    ReplyFormat(
        "minimax-m2",
        (
            CallSyntax(
                '<invoke name="{name}">\n',
                "</invoke>\n",
                "tagged",
                opener="<minimax:tool_call>\n",
                closer="</minimax:tool_call>",
                parameter='<parameter name="{key}">{value}</parameter>\n',
            ),
        ),
    ),
    ReplyFormat(
        "minimax-m3",
        (
            CallSyntax(
                _M3 + '<invoke name="{name}">',
                _M3 + "</invoke>\n",
                "tree",
                opener=_M3 + "<tool_call>\n",
                closer=_M3 + "</tool_call>",
                parameter=_M3 + "<{key}>{value}" + _M3 + "</{key}>",
            ),
        ),
    ),
    ReplyFormat(
        "gemma-4",
        (CallSyntax("<|tool_call>call:{name}", "<tool_call|>", "quoted", quote='<|"|>'),),
        _GEMMA_THINK,
        ignored=("<|tool_response>",),
    ),
    ReplyFormat(
        "gpt-oss",
        (
            _HARMONY,
            replace(_HARMONY, head=" to=functions.{name}<|channel|>commentary json<|message|>", is_usual=True),
            replace(_HARMONY, head="<|channel|>{any} to=functions.{name}{any}<|message|>"),
            replace(_HARMONY, head=" to=functions.{name}<|channel|>{any}<|message|>"),
        ),
        _HARMONY_THINK,
        answer_openers=("<|channel|>final<|message|>", "<|channel|>{any}<|message|>"),
        ignored=("<|end|>", "<|call|>", "<|return|>", "<|constrain|>"),
    ),
)
FORMATS = {entry.name: entry for entry in _ENTRIES}
