"""Learns a template's traits by rendering small conversations whose every text is a marker."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import msgspec

from foreword.chat.content import MEDIA_KINDS, text_part
from foreword.chat.messages import Conversation, outline
from foreword.chat.tools import fit_tools
from foreword.chat.traits import ABSENT, BESIDE_CALLS, PARTS_ONLY, STRING_ONLY, ContentFormat, ContentForms, Traits
from foreword.errors import RequestError
from foreword.protocol.requests import ROLES, JsonObject
from foreword.template import Template
from foreword.template.budget import exceeded

_MAX_LEARNING_SECONDS = 3  # each of many probes could stay just within its own budget
SYSTEM, USER, REPLY, LATER, REASONING = "qsystemq", "quserq", "qreplyq", "qlaterq", "qreasoningq"
DEFINED, CALLED, KEY, VALUE, RESULT = "qdescriptionq", "qfunctionq", "qkeyq", "qvalueq", "qresultq"
_FIRST, _SECOND = "qfirstq", "qsecondq"
STRAY = "qstrayq"  # under a key that no template reads, it shows only where a part is printed as data
_CALL_ID = "call_0123456789abcdef"
_ARGUMENTS = {KEY: VALUE}
_MAX_OUTLINE_BYTES = 1024
TOOL: JsonObject = {
    "type": "function",
    "function": {
        "name": CALLED,
        "description": DEFINED,
        "parameters": {
            "type": "object",
            "properties": {KEY: {"type": "string", "description": "A text."}},
            "required": [KEY],
        },
    },
}


def message(role: str, content: Any, **more: Any) -> JsonObject:
    return {"role": role, "content": content, **more}


def call(name: str = CALLED, arguments: Any = _ARGUMENTS, id: str = _CALL_ID) -> JsonObject:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_exchange(content: Any = None, result: Any = RESULT, arguments: Any = _ARGUMENTS) -> list[JsonObject]:
    calling = message("assistant", content, tool_calls=[call(arguments=arguments)])
    return [message("user", USER), calling, message("tool", result, tool_call_id=_CALL_ID)]


def _around(role: str, content: Any) -> list[JsonObject]:
    """A conversation in which a message of this role is at home."""
    if role == "tool":
        return tool_exchange(result=content)
    subject = message(role, content)
    if role == "user":
        return [subject]
    if role in ("system", "developer"):
        return [subject, message("user", USER)]
    return [message("user", USER), subject, message("user", LATER)]


def shows(text: str | None, *markers: str) -> bool:
    return text is not None and all(marker in text for marker in markers)


class Prober:
    """Each probe goes through the real normalizer, and the first candidate that works, the least change, is kept."""

    def __init__(self, template: Template, variables: JsonObject, content_format: ContentFormat) -> None:
        self._template = template
        self._variables = variables
        self._format = content_format
        self._spelling = lru_cache(maxsize=256)(self._probe_part)
        self.traits = Traits(ROLES | template.source.roles, template.source.words)
        self._possible_forms: dict[str, ContentForms] = {}
        self._deadline: float | None = time.thread_time() + _MAX_LEARNING_SECONDS
        self._learn_basics()
        self._learn_forms(sorted(self.traits.roles - {"tool"}))
        self._learn_calls()
        self._learn_forms(["tool"])
        self._learn_arguments()
        self._learn_call_type()
        self._learn_null_content()
        self._learn_developer()
        self._learn_reasoning()
        self._learn_tool_defaults()
        self._deadline = None
        forms = self.traits.forms | self._possible_forms
        self.hopeful_traits = replace(self.traits, forms=forms) if forms != self.traits.forms else None
        """For a template that takes a form of content only in some positions, traits that leave it as it came."""

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None = None,
        traits: Traits | None = None,
        **more: Any,
    ) -> str | None:
        """None if the template fails."""
        if self._deadline and time.thread_time() > self._deadline:
            raise exceeded(f"work for its probes ({_MAX_LEARNING_SECONDS} CPU-seconds)")
        traits = traits or self.traits
        variables = {**self._variables, "documents": None, "add_generation_prompt": True, **more}
        try:
            variables["messages"] = Conversation(messages, traits, lambda _, part: part).messages
            if tools or traits.no_tools is not ABSENT:
                variables["tools"] = fit_tools(tools, traits) if tools else traits.no_tools
            return self._template.render(variables)
        except RequestError as error:
            if error.code == "template_budget":
                raise
            return None

    def _adopt(
        self, changes: Iterable[JsonObject], messages: list[JsonObject], *markers: str, tools: bool = False
    ) -> bool:
        for change in changes:
            candidate = replace(self.traits, **change)
            if shows(self.render(messages, [TOOL] if tools else None, candidate), *markers):
                self.traits = candidate
                return True
        return False

    def _all_roles(self, forms: ContentForms) -> dict[str, ContentForms]:
        return dict.fromkeys(self.traits.roles, forms)

    def _learn_basics(self) -> None:
        no_tools: list[Any] = [None, [], ABSENT]
        options = product((False, True), no_tools, (STRING_ONLY, PARTS_ONLY))
        changes = [{"needs_reasoning": a, "no_tools": b, "forms": self._all_roles(c)} for a, b, c in options]
        if not self._adopt(changes, _around("assistant", REPLY), USER, REPLY):
            self._adopt(changes, _around("user", USER), USER)

    def _learn_forms(self, roles: Sequence[str]) -> None:
        for role in roles:
            forms = {"string": STRING_ONLY, "openai": PARTS_ONLY}.get(self._format) or self._probe_forms(role)
            self.traits = replace(self.traits, forms={**self.traits.forms, role: forms})

    def _probe_forms(self, role: str) -> ContentForms:
        as_sent = replace(self.traits, forms={**self.traits.forms, role: ContentForms(True, True, True)})
        first, second = ({**text_part(text), "stray": STRAY} for text in (_FIRST, _SECOND))

        def places(content: Any, *markers: str) -> set[int]:
            alone = _around(role, content)
            after_system = [message("system", SYSTEM), *alone]
            settings = product((alone, after_system, _around("assistant", REPLY)[:2] + alone), (None, [TOOL]))
            texts = (self.render(messages, tools, as_sent) for messages, tools in settings)
            return {place for place, text in enumerate(texts) if shows(text, *markers) and not shows(text, STRAY)}

        found = places(_FIRST, _FIRST), places([first], _FIRST), places([first, second], _FIRST, _SECOND)
        best = max(map(len, found))
        if not best:
            return STRING_ONLY
        empty_string = bool(places(""))
        self._possible_forms[role] = ContentForms(bool(found[0]), bool(found[1]), bool(found[2]), empty_string)
        string, one_part, many_parts = (len(works) == best for works in found)
        return ContentForms(string, one_part, many_parts, empty_string)

    def _learn_calls(self) -> None:
        blanks = [{BESIDE_CALLS: blank} for blank in (ABSENT, "", None)]
        options = product((False, True), (False, True), ("object", "string"), blanks)
        changes = [
            {"results_need_name": a, "short_call_ids": b, "arguments": c, "null_content": d} for a, b, c, d in options
        ]
        exchange = tool_exchange()
        # The call's id and the name in its result are repaired even if the template leaves out something else.
        for markers in ((VALUE, RESULT), (VALUE,), (RESULT,)):
            if self._adopt(changes, exchange, *markers, tools=True):
                return
        self._adopt(changes, exchange[:2], tools=True)  # no place for calls, but a null content need not fail

    def _learn_arguments(self) -> None:
        """A string is passed as it is only if it comes out where, and as, the template would write the object."""
        either = replace(self.traits, arguments="either")
        sent = json.dumps(_ARGUMENTS, separators=(",", " : "))
        from_string = self.render(tool_exchange(arguments=sent), [TOOL], either) or ""
        from_object = self.render(tool_exchange(), [TOOL], either) or ""
        before, found, after = from_string.partition(sent)
        if not found or self.traits.arguments == "string":
            return
        middle = from_object.removeprefix(before).removesuffix(after)
        if middle == repr(_ARGUMENTS) or "".join(middle.split()) == "".join(sent.split()):
            self.traits = either

    def _learn_call_type(self) -> None:
        exchange = tool_exchange()
        del exchange[1]["tool_calls"][0]["type"]
        self._adopt(({"calls_need_type": needed} for needed in (False, True)), exchange, VALUE, tools=True)

    def _learn_null_content(self) -> None:
        for role in self.traits.roles:
            messages = _around(role, None)
            if self.render(messages, [TOOL] if role == "tool" else None) is None:
                self.traits = replace(self.traits, null_content={**self.traits.null_content, role: ""})

    def _learn_developer(self) -> None:
        def keeps_role(before: list[JsonObject]) -> bool:
            developer, system = (self.render([*before, *_around(role, SYSTEM)]) for role in ("developer", "system"))
            return shows(developer, SYSTEM) or not shows(system, SYSTEM)

        earlier = _around("assistant", REPLY)[:2]
        self.traits = replace(self.traits, developer_first=keeps_role([]), developer_later=keeps_role(earlier))

    def _learn_reasoning(self) -> None:
        changes = [{"reasoning_key": key} for key in (None, "reasoning")]
        self._adopt(changes, self.reasoned(), REASONING)

    def reasoned(self) -> list[JsonObject]:
        return [message("user", USER), message("assistant", REPLY, reasoning_content=REASONING)]

    def _learn_tool_defaults(self) -> None:
        question = _around("user", USER)
        if not shows(self.render(question, [TOOL]), CALLED):
            return
        function = TOOL["function"]

        def without(value: JsonObject, key: str) -> JsonObject:
            return {name: item for name, item in value.items() if name != key}

        lacking: list[tuple[str, Any, JsonObject]] = [
            ("type", "function", without(TOOL, "type")),
            ("description", "", {**TOOL, "function": without(function, "description")}),
            ("parameters", {"type": "object", "properties": {}}, {**TOOL, "function": without(function, "parameters")}),
            ("properties", {}, {**TOOL, "function": {**function, "parameters": {"type": "object"}}}),
        ]
        defaults = {key: default for key, default, tool in lacking if not shows(self.render(question, [tool]), CALLED)}
        self.traits = replace(self.traits, tool_defaults=defaults)

    def place(self, role: str, part: JsonObject) -> JsonObject | None:
        """A part that is not text, as it came or under its plain type ("image"); None if the template ignores both."""
        sample = msgspec.json.encode(outline(part))
        if self._format == "string" or len(sample) > _MAX_OUTLINE_BYTES:
            return None
        kind = self._spelling(role, sample)
        return None if kind is None else part if kind == part["type"] else {**part, "type": kind}

    def _probe_part(self, role: str, sample: bytes) -> str | None:
        part = msgspec.json.decode(sample) | {"stray": STRAY}
        as_sent = replace(self.traits, forms={**self.traits.forms, role: PARTS_ONLY})

        def with_part(*parts: JsonObject) -> str | None:
            messages = _around(role, [*parts, text_part(_FIRST)])
            return self.render(messages[:2] if role == "assistant" else messages, traits=as_sent)

        # A template may write a separator, or an empty text, for a part that it does not know.
        ignored = {with_part(), with_part({"type": "unknown"}), with_part(text_part(""))}
        # A template for speech recognition shows no text of the user's, with or without the part.
        texts = [_FIRST] if shows(with_part(), _FIRST) else []
        for kind in (part["type"], MEDIA_KINDS.get(part["type"])):
            text = with_part({**part, "type": kind}) if kind else None
            if text not in ignored and shows(text, *texts) and not shows(text, STRAY):
                return str(kind)
        return None
