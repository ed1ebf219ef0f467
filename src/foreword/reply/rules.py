"""Compiles a format into the rules that the parser tries."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from foreword.formats.syntax import CallSyntax, ReplyFormat, first_marker, literals
from foreword.formats.table import PLAIN_ARRAY
from foreword.reply.patterns import ANY_NAME, Marks, Pattern, compiled, finder
from foreword.reply.tagged import TagPatterns
from foreword.reply.values import escaped

Action = Literal["call", "object", "think", "answer", "skip"]
Calls = Literal["none", "auto", "required", "named"]

_JSON_OBJECT = re.compile(r'(.*)\{\s*"[^{]*(?:\{(?:name|id|index)\}[^{]*)+', re.DOTALL)
_PLAIN_ARGUMENTS = CallSyntax("", parallel=False)


@dataclass(frozen=True, slots=True)
class Rule:
    pattern: Pattern
    action: Action
    syntax: int = 0
    trigger: str = ""
    """The markup that the rule starts with. Without it, the rule holds only where a part of the reply starts."""
    lead: str = ""
    """The markup before the first slot, without white space."""


class CompiledSyntax:
    def __init__(self, source: CallSyntax, marks: Marks) -> None:
        self.source = source
        self.is_marked = bool(first_marker(source.opener + source.head))
        self.parameter, self.quote = marks.mark(source.parameter), marks.mark(source.quote)
        self.tags = TagPatterns(self.parameter, marks.mark(source.tail)) if source.body == "tagged" else None
        self.string_type = dict(source.type_names).get("string", "")
        # A call that is one JSON object may have its keys in another order, or more of them.
        whole = (
            _JSON_OBJECT.fullmatch(source.head) if source.body in ("json", "python") and "}" in source.tail else None
        )
        self.before_object = whole[1] if whole else None
        after = source.tail.replace("{id}", "").partition("}")[2]
        tails = [source.tail, "}" + after, ',"{key}":"{id}"}' + after] if whole else [source.tail]
        self.tails = [compiled(marks.mark(tail)) for tail in tails]
        self.object_tails = [compiled(marks.mark(after))]
        self.next_tail = finder(self.tails[:1])

    def heads(self, before: str) -> list[tuple[str, Action]]:
        """A head takes in the brace that starts the arguments, to be sure of it. The parser then steps back."""
        brace = {"json": "{", "python": "{", "quoted": "{", "keywords": "("}.get(self.source.body, "")
        heads: list[tuple[str, Action]] = [(before + self.source.head + brace, "call")]
        if self.before_object is not None:
            heads.append((before + self.before_object + '{"{key}"', "object"))
        return heads


class Rules:
    def __init__(
        self, format: ReplyFormat, calls: Calls, token_ids: Mapping[str, int], odd_names: Sequence[str] = ()
    ) -> None:
        """Tokens in `token_ids` count as markup only when the model writes them as those ids."""
        spellings = ((text, name) for name in odd_names for text in (escaped(name), name))
        self.names = {text: name for text, name in spellings if ANY_NAME.fullmatch(text)}
        """The odd names, by their spellings."""
        sources = list(format.calls if calls != "none" else ())
        in_use = "\0".join(replace(format, calls=tuple(sources)).texts)
        self.marks = marks = Marks({token: id for token, id in token_ids.items() if token in in_use})
        sources += {"required": [PLAIN_ARRAY], "named": [_PLAIN_ARGUMENTS]}.get(calls, [])
        self.syntaxes = [CompiledSyntax(source, marks) for source in sources]

        def rule(text: str, action: Action, syntax: int = 0) -> Rule:
            lead = "".join(marks.mark(literals(text)[0]).split())
            pattern = compiled(marks.mark(text), tuple(self.names) if "{name}" in text else ())
            return Rule(pattern, action, syntax, marks.mark(first_marker(text)), lead)

        opening: list[Rule] = []
        closing: list[Rule] = []
        self.after_call: list[list[Rule]] = []
        for number, syntax in enumerate(self.syntaxes):
            source = syntax.source
            for before in dict.fromkeys([source.opener, source.opener if not first_marker(source.head) else ""]):
                opening += [rule(text, action, number) for text, action in syntax.heads(before)]
            if first_marker(source.opener) and first_marker(source.closer):
                closing += [rule(source.opener + source.closer, "skip"), rule(source.closer, "skip")]
            next_heads = [head for before in dict.fromkeys([source.separator, ""]) for head in syntax.heads(before)]
            following = [rule(text, action, number) for text, action in next_heads if source.head]
            self.after_call.append(following + [rule(source.closer, "skip")] * bool(source.closer.strip()))
        opening.sort(key=lambda it: (not self.syntaxes[it.syntax].source.head, it.action == "object"))

        thinking = format.thinking
        think = [rule(thinking.opener, "think")] if thinking else []
        answer = [rule(text, "answer") for text in format.answer_openers]
        layout = (format.answer_closer, *format.ignored, thinking.bridge if thinking else "")
        skip = closing + [rule(text, "skip") for text in layout if text.strip()]
        no_thought = [rule(thinking.closer, "skip")] if thinking else []  # some models close reasoning never opened
        self.at_start = [*opening, *think, *answer, *skip, *no_thought]
        self.in_text = [it for it in (*opening, *answer, *skip) if it.trigger]
        self.in_reasoning = [rule(thinking.closer, "answer"), *answer[:1]] if thinking else []
        self.in_reasoning += [it for it in opening if it.trigger and format.calls_end_thinking]
        self.next_in_text = finder(it.pattern for it in self.in_text)
        self.next_in_reasoning = finder(it.pattern for it in self.in_reasoning)

    def ends_call(self, text: str) -> bool:
        return bool(first_marker(text)) and any(text.strip() in syntax.source.tail for syntax in self.syntaxes)


@lru_cache(maxsize=128)
def rules_for(
    format: ReplyFormat, calls: Calls, token_ids: frozenset[tuple[str, int]], odd_names: tuple[str, ...]
) -> Rules:
    return Rules(format, calls, dict(token_ids), odd_names)
