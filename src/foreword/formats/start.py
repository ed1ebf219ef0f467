"""The state in which a prompt leaves the model."""

from dataclasses import dataclass

from foreword.formats.syntax import ReplyFormat

_LOOKED_AT = 256  # characters at the end of a prompt


@dataclass(frozen=True, slots=True)
class ReplyStart:
    in_reasoning: bool = False
    may_think: bool = False
    in_answer: bool = False
    prefill: str = ""


def reply_start(format: ReplyFormat, prompt: str, continues: bool) -> ReplyStart:
    turn = prompt.rpartition(format.header)[2] if continues and format.header and format.header in prompt else ""
    thinking = format.thinking
    end = prompt[-_LOOKED_AT:].rstrip()
    in_answer = continues or end.endswith(format.answer_openers)
    if thinking is None:
        return ReplyStart(in_answer=in_answer, prefill=turn)
    opener = thinking.opener.strip()
    is_open = turn.rfind(opener) > turn.rfind(thinking.closer) if continues else end.endswith(opener)
    return ReplyStart(
        is_open, not (is_open or in_answer or end.endswith(thinking.closer)), in_answer and not is_open, turn
    )
