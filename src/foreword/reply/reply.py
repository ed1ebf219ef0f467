"""One reply, read incrementally: detokenize, apply the stops, parse."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

from foreword.errors import RequestError
from foreword.protocol.replies import TokenLogprob
from foreword.reply.events import Event, Finish, Tokens
from foreword.reply.parser import Parser
from foreword.reply.pieces import Pieces, whole_characters
from foreword.reply.rules import Rules
from foreword.reply.state import ReplyState, Waiting, save_state
from foreword.reply.stops import StopStrings


@dataclass(slots=True)
class ReplySettings:
    """What the model and the request decide."""

    pieces: Pieces
    rules: Rules
    schemas: Mapping[str, Any]
    named_tool: str
    hold: int
    stop_strings: Sequence[str]
    stop_ids: Set[int]
    requested_stop_ids: Sequence[int]
    min_tokens: int
    keeps_stop: bool
    skips_special: bool
    shows_special_stop: bool
    gives_ids: bool
    hides_tokens: bool
    """Ids and logprobs would spell out reasoning that is not to be shown."""


class Reply:
    """Feed it token ids as they come, then call `finish`. Both give events, and neither does I/O."""

    def __init__(self, settings: ReplySettings, state: ReplyState) -> None:
        self._settings = settings
        self._state = state
        self._parser = Parser(state.parser, settings.rules, settings.schemas, settings.named_tool, settings.hold)
        self._ordinary = settings.pieces.ordinary
        self._stop_ids = settings.stop_ids
        self._stops = StopStrings(settings.stop_strings) if settings.stop_strings else None
        self.token_ids: list[int] = []
        """The ids read by this object, without any past a stop."""

    @property
    def is_finished(self) -> bool:
        """True once a stop has matched, when the engine can be told to stop too."""
        return self._state.finish is not None

    @property
    def token_count(self) -> int:
        return self._state.count

    @property
    def reasoning_token_count(self) -> int | None:
        """The tokens so far between the reasoning's markup. None if the model has no such markup."""
        return self._state.parser.reasoning_tokens if self._settings.rules.in_reasoning else None

    def feed(self, token_ids: Iterable[int], logprobs: Sequence[TokenLogprob] | None = None) -> list[Event]:
        ids: list[int] = token_ids if type(token_ids) is list else list(map(int, token_ids))
        state, events = self._state, []  # type: ReplyState, list[Event]
        if logprobs is not None and len(logprobs) != len(ids):
            raise RequestError(f"there are {len(logprobs)} of them for {len(ids)} token ids.", "logprobs")
        if state.finish or not ids:
            return events
        if len(ids) == 1 and logprobs is None and not (state.waiting or state.starts_text or self._settings.gives_ids):
            # The usual step: one token of whole characters, which cannot begin a stop.
            text = self._ordinary.get(ids[0])
            if text and ids[0] not in self._stop_ids and (not self._stops or self._stops.starts.isdisjoint(text)):
                state.count += 1
                state.offset += (length := len(text))
                self.token_ids += ids
                self._parser.feed(text, events, None, (length,))
                return events
        if len(ids) > 1 and not self._settings.pieces.has_all(ids):
            for token_id in takewhile(lambda it: it not in self._stop_ids, ids):
                self._settings.pieces.bytes_of(token_id)  # an unknown id must not cost the reply those before it
        ready: list[Waiting] = []
        finish = None
        for position, token_id in enumerate(ids):
            if finish := self._take(token_id, logprobs[position] if logprobs else None, ready):
                break
        self._release(ready, events, finish)
        return events

    def finish(self, reason: str = "stop", stop_reason: str | int | None = None) -> list[Event]:
        """End the reply, for the engine's reason. After a stop has matched, there is nothing more."""
        events: list[Event] = []
        if not self._state.finish:
            self._release(self._flush(), events, Finish(reason, stop_reason))
        return events

    def _take(self, token_id: int, logprob: TokenLogprob | None, ready: list[Waiting]) -> Finish | None:
        state, settings = self._state, self._settings
        data, mark = settings.pieces.bytes_of(token_id), settings.rules.marks.of_id.get(token_id, "")
        state.count += 1
        may_stop = state.count > settings.min_tokens
        if token_id in self._stop_ids and may_stop:
            is_shown = settings.shows_special_stop if token_id in settings.pieces.special else settings.keeps_stop
            is_requested = token_id in settings.requested_stop_ids
            text = data.decode(errors="replace") if is_shown else ""
            # The parser would spell out a mark that it has no use for, as in reasoning. The ending stands in for it.
            ready += [*self._flush(), Waiting(token_id, text, mark if is_shown and is_requested else "", logprob)]
            return Finish("stop", token_id if is_requested else None)
        if settings.skips_special and not mark and token_id in settings.pieces.special:
            data = b""
        elif state.starts_text:
            data = data[1:] if settings.pieces.loses_first_space(token_id) else data
            state.starts_text = False
        text, partial = whole_characters(bytes(state.partial) + data if state.partial else data)
        if mark and state.partial:
            state.waiting[-1].text, text = state.waiting[-1].text + "\ufffd", data.decode()
        state.partial = list(partial)
        state.waiting.append(Waiting(token_id, text, mark, logprob))
        if not text and len(state.waiting) > 1:
            return None  # it only joins those that wait; going over them again would make a long run quadratic
        if self._stops:
            return self._apply_stops(self._stops, ready, len(text) if may_stop else 0)
        if text or not partial:
            count = len(state.waiting) - bool(partial)
            ready += state.waiting[:count]
            del state.waiting[:count]
        return None

    def _apply_stops(self, stops: StopStrings, ready: list[Waiting], new: int) -> Finish | None:
        state, settings = self._state, self._settings
        text = "".join([token.text for token in state.waiting])
        if found := stops.find(text, new):
            start, end = found
            room = end if settings.keeps_stop else start
            for token in state.waiting:
                if room > 0:
                    is_cut = room < len(token.text)
                    ready.append(Waiting(token.id, token.text[:room], "" if is_cut else token.mark, token.logprob))
                room -= len(token.text)
            state.waiting, state.partial = [], []
            return Finish("stop", text[start:end])
        room = stops.possible_start(text)
        count = end = 0
        for position, token in enumerate(state.waiting, 1):
            end += len(token.text)
            if end > room:
                break
            # A token without text may be the start of a character in the next.
            count = position if token.text or (end == len(text) and not state.partial) else count
        count = min(count, len(state.waiting) - bool(state.partial))
        ready += state.waiting[:count]
        del state.waiting[:count]
        return None

    def _flush(self) -> list[Waiting]:
        state = self._state
        if state.partial and state.waiting:
            state.waiting[-1].text += whole_characters(bytes(state.partial), is_last=True)[0]
        ready, state.waiting, state.partial = state.waiting, [], []
        return ready

    def _release(self, ready: list[Waiting], events: list[Event], finish: Finish | None) -> None:
        state = self._state
        texts = [token.mark or token.text for token in ready]
        ends = [*accumulate(map(len, texts))] if self._settings.rules.in_reasoning else ()
        self._parser.feed("".join(texts), events, None, ends)
        if finish:
            state.finish = self._end(finish, events)
        ids, offsets = [token.id for token in ready], []
        for token in ready:
            offsets.append(state.offset)
            state.offset += len(token.text)
        self.token_ids += ids
        logprobs = [token.logprob for token in ready if token.logprob is not None]
        if (logprobs or (ids and self._settings.gives_ids)) and not self._settings.hides_tokens:
            events.append(Tokens(ids, logprobs if len(logprobs) == len(ids) else None, offsets))
        if state.finish:
            events.append(state.finish)

    def _end(self, finish: Finish, events: list[Event]) -> Finish:
        settings, parsed, stop = self._settings, self._state.parser, finish.stop_reason
        marks = settings.rules.marks
        spelled = marks.spell(marks.of_id.get(stop, "")) if isinstance(stop, int) else stop or ""
        # A stop string cuts a reply short, unless it is a call's closing tag. That the call then needs.
        ends_call = settings.rules.ends_call(spelled)
        is_needed = ends_call and not settings.keeps_stop and (parsed.call or parsed.buffer.strip())
        is_whole = finish.reason == "stop" and (ends_call or not isinstance(stop, str))
        self._parser.feed(marks.mark(spelled) if is_needed else "", events, "stop" if is_whole else "cut")
        # As OpenAI and vLLM have it, a call of the one tool that was named ends in "stop".
        if finish.reason == "stop" and 0 < parsed.calls_ended == parsed.calls_started and not settings.named_tool:
            return Finish("tool_calls", stop)
        return finish

    def state(self) -> str:
        """All that `Frontend.reply` needs to go on in another process. Its size does not grow with the reply."""
        return save_state(self._state)


class EmptyReply(Reply):
    """For `max_tokens: 0`. It drops the token that the engine had to generate."""

    def feed(self, token_ids: Iterable[int], logprobs: Sequence[TokenLogprob] | None = None) -> list[Event]:
        return self.finish() if list(token_ids) else []

    def finish(self, reason: str = "stop", stop_reason: str | int | None = None) -> list[Event]:
        return super().finish("length")
