"""A request's constraint, and its three forms."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from foreword.constraints.calls import calls_grammar
from foreword.constraints.grammar import Foreign, Json, Maybe, Node, Regex, Through, Without, one_of
from foreword.constraints.lark import lark
from foreword.constraints.schema import Schema
from foreword.constraints.structural_tag import structural_tag
from foreword.errors import RequestError
from foreword.formats.start import ReplyStart, reply_start
from foreword.formats.syntax import CallSyntax, ReplyFormat, literals
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import ControlTokens

ConstraintFormat = Literal["auto", "json_schema", "structural_tag", "llguidance"]
_GAP = Regex(r"[ \n]{0,4}")


@dataclass(frozen=True, slots=True)
class Demands:
    """What a request asks of the reply, whatever the model."""

    tools: dict[str, Schema] = field(default_factory=dict)
    mode: Literal["none", "auto", "required", "named"] = "none"
    parallel: bool = True
    answer: Node | None = None
    """What the content must be, if the reply makes no call."""
    native: JsonObject | None = None
    """The same as vLLM's `structured_outputs`."""
    notes: tuple[str, ...] = ()

    def without_tools(self) -> "Demands":
        return Demands(answer=self.answer, native=self.native, notes=self.notes)


def _is_open(text: str) -> bool:
    return text.count("{") + text.count("[") > text.count("}") + text.count("]")


class Constraint:
    """Each form is built when first read."""

    def __init__(self, demands: Demands, format: ReplyFormat, start: ReplyStart, tokens: ControlTokens) -> None:
        self._demands = demands
        self._format = format
        self._start = start
        self._tokens = tokens
        self._loosened: list[str] = []
        self._must_call = demands.mode in ("required", "named")
        self._is_lark = isinstance(demands.answer, Foreign) and demands.answer.is_lark and not self._must_call
        prefill = start.prefill.rpartition(format.thinking.closer)[2] if format.thinking else start.prefill
        if start.in_answer and (self._must_call or isinstance(demands.answer, Json)) and _is_open(prefill):
            raise RequestError(
                "the final message has begun the JSON, and the constraint would begin it again. Remove one of them.",
                "continue_final_message",
            )

    @cached_property
    def json_schema(self) -> JsonObject | None:
        """A plain schema for the whole answer. None where JSON cannot say it: optional calls, regexes and grammars."""
        demands = self._demands
        if not self._must_call:
            return demands.answer.schema if isinstance(demands.answer, Json) else None
        if demands.mode == "named":
            return {"type": "object", **next(iter(demands.tools.values())).plain()}
        definitions: JsonObject = {}
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "enum": [name]},
                    "parameters": {"type": "object", **schema.moved(schema.root, definitions, f"t{number}d")},
                },
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            for number, (name, schema) in enumerate(demands.tools.items())
        ]
        array = {
            "type": "array",
            "minItems": 1,
            **({} if demands.parallel else {"maxItems": 1}),
            "items": {"anyOf": calls},
        }
        return {**array, "$defs": definitions} if definitions else array

    @cached_property
    def structural_tag(self) -> str:
        """For xgrammar: the whole reply in the model's own syntax, reasoning included."""
        if self._is_lark:
            raise RequestError("a structural tag cannot hold a Lark grammar. Send EBNF.", "structured_outputs.grammar")
        return (self._demands.native or {}).get("structural_tag") or structural_tag(self._grammar)

    @cached_property
    def llguidance(self) -> str:
        """The same as a Lark grammar."""
        if "structural_tag" in (self._demands.native or {}):
            raise RequestError("it cannot be given as an llguidance grammar.", "structured_outputs.structural_tag")
        return lark(self._grammar, self._tokens)

    def notes(self) -> list[str]:
        if self._demands.tools:
            _ = self._grammar  # building it finds what it cannot enforce
        loosened = (f"{path}: the model's call syntax enforces only a part of this." for path in self._loosened)
        return [*self._demands.notes, *dict.fromkeys(loosened)]

    def test_of_other_prompts(self) -> Callable[[str], bool]:
        """Tells whether the same demands give this constraint after another prompt without a prefill."""
        format, start = self._format, self._start
        return lambda prompt: reply_start(format, prompt, False) == start

    def for_engine(self, form: ConstraintFormat) -> tuple[JsonObject | None, bool]:
        """vLLM's `structured_outputs`, and whether that covers the reasoning too."""
        demands, start = self._demands, self._start
        answers_later = start.in_reasoning or (self._format.answer_openers and not start.in_answer)
        if form == "auto" and (answers_later or (demands.tools and self._format.calls)):
            form = "llguidance" if self._is_lark else "structural_tag"
        if form == "llguidance":
            return {"grammar": self.llguidance}, True
        if form == "structural_tag":
            return {"structural_tag": self.structural_tag}, "structural_tag" not in (demands.native or {})
        return {"json": self.json_schema} if self._must_call else demands.native, False

    @cached_property
    def _grammar(self) -> Node:
        demands, format, start = self._demands, self._format, self._start
        opener = format.answer_openers[0] if format.answer_openers and not start.in_answer else ""
        gap = _GAP if start.in_reasoning or start.may_think else ""
        answers: list[Node] = []
        if demands.answer is not None and not self._must_call:
            answers.append((opener, demands.answer, Maybe(format.answer_closer) if format.answer_closer else ""))
        if demands.tools and format.calls:
            first, *others = format.calls
            answers += self._with_calls(first, opener, demands.answer is None and not self._must_call)
            for syntax in (it for it in others if it.is_usual):
                answers += self._with_calls(syntax, opener, False)
        elif self._must_call:
            answers.append(Json(self.json_schema))
        thinking, reply = format.thinking, one_of(*answers)
        if thinking is None or not gap:
            return reply
        thought = (Through(thinking.closer), thinking.bridge, gap)
        return (thought if start.in_reasoning else Maybe((_GAP, thinking.opener, *thought)), reply)

    def _with_calls(self, syntax: CallSyntax, opener: str, allows_prose: bool) -> list[Node]:
        demands, format = self._demands, self._format
        trigger, rest = calls_grammar(syntax, demands.tools, demands.parallel, self._loosened)
        # Where an answer has markup of its own, it is closed before the calls, even if it is empty.
        closer = format.answer_closer
        lead = (opener, closer) if closer else _GAP if trigger else ""
        if not allows_prose:
            return [(lead, trigger, *rest, Maybe(format.ignored[0]) if closer and format.ignored else "")]
        if closer:
            ending = Maybe(format.ignored[0]) if format.ignored else ""
            return [(opener, Through(closer), Maybe((trigger, *rest)), ending)]
        if opener:
            return [(opener, Without(trigger)), (trigger, *rest)]
        if trigger:
            return [Without(trigger), (Through(trigger), *rest)]
        first = literals(syntax.opener + syntax.head)[0].lstrip()[:1]
        prose = Regex(rf"[^\{first}\s][\s\S]*") if first in ("[", "{") else Without("")
        return [prose, tuple(rest)]
