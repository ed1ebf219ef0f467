"""One request on its way through an engine. A whole response is its stream, collected."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from foreword.engines.engine import EngineError, Job, Step, Steps
from foreword.engines.prefixes import Prefixes
from foreword.errors import RequestError
from foreword.protocol.requests import ChatRequest, JsonObject
from foreword.reply.choices import ChoiceWriter, Echo, echo_of
from foreword.reply.derender import envelope, usage
from foreword.reply.events import Event, Text
from foreword.telemetry import Record


class _Choice:
    """Each choice is a request of its own to the engine, so that its stop string aborts it alone."""

    def __init__(self, index: int, job: Job, steps: Steps) -> None:
        self.index = index
        self.job = job
        self.steps = steps
        self.reply = job.front.reply(job.prompt)
        self.cached_tokens: int | None = None
        self.echo: Echo | None = None
        self.is_first = True
        self.plain: JsonObject | None = None


Progress = AsyncGenerator[tuple[_Choice, list[Event]], None]


class Generation:
    """Made by `Gateway`. Read it once, with `response` or `chunks`."""

    def __init__(self, id: str, plans: Sequence[tuple[Job, list[Steps]]], record: Record, prefixes: Prefixes) -> None:
        self._id = id
        self._record = record
        self._prefixes = prefixes
        pairs = [(job, steps) for job, streams in plans for steps in streams]
        self._choices = [_Choice(index, job, steps) for index, (job, steps) in enumerate(pairs)]
        job = plans[0][0]
        self._request = job.prompt.request
        self._is_chat = isinstance(self._request, ChatRequest)
        self._writer = ChoiceWriter(self._request, job.pieces)
        self.is_stream = bool(self._request.stream)

    async def response(self) -> JsonObject:
        gathered: list[list[Event]] = [[] for _ in self._choices]
        with self._recording():
            async with aclosing(self._progress()) as progress:
                async for choice, events in progress:
                    gathered[choice.index] += events
        choices = [
            self._writer.message(choice.index, events) if self._is_chat else self._delta(choice, events)
            for choice, events in zip(self._choices, gathered, strict=True)
        ]
        kind = "chat.completion" if self._is_chat else "text_completion"
        head = envelope(kind, self._id, self._record.scope.model, choices)
        return {**head, "usage": self._usage(), **self._chat_prompt()}

    async def chunks(self) -> AsyncGenerator[JsonObject, None]:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        head = envelope(kind, self._id, self._record.scope.model, [])
        options = self._request.stream_options
        has_usage = bool(options and options.include_usage)
        is_continuous = bool(options and has_usage and options.continuous_usage_stats)
        if has_usage:
            head["usage"] = None
        first = self._chat_prompt()
        with self._recording():
            async with aclosing(self._progress()) as progress:
                async for choice, events in progress:
                    chunk = {**head, "choices": [self._delta(choice, events)]}
                    if first:
                        chunk, first = chunk | first, {}
                    if is_continuous:
                        chunk["usage"] = self._usage_so_far()
                    yield chunk
        if has_usage:
            yield {**head, "usage": self._usage()}

    def _recording(self) -> Record:
        self._record.schedule = asyncio.get_running_loop().call_soon
        return self._record

    def _delta(self, choice: _Choice, events: list[Event]) -> JsonObject:
        is_first, choice.is_first = choice.is_first, False
        if self._is_chat and not is_first and len(events) == 1 and type(event := events[0]) is Text:
            # The usual step. Its choice is the same every time but for the text.
            choice.plain = choice.plain or self._writer.delta(choice.index, events, False)
            return {**choice.plain, "delta": {"content": event.text}}
        if self._is_chat:
            return self._writer.delta(choice.index, events, is_first)
        written = self._writer.completion(choice.echo or Echo(), choice.index, events, is_first)
        return written | self._prompt_ids(choice) if is_first else written

    def _prompt_ids(self, choice: _Choice) -> JsonObject:
        return {"prompt_token_ids": choice.job.prompt.token_ids.tolist()} if self._request.return_token_ids else {}

    def _chat_prompt(self) -> JsonObject:
        """A chat has one prompt, which vLLM gives beside the choices and not in each."""
        request, choice = self._request, self._choices[0]
        if not isinstance(request, ChatRequest):
            return {}
        return self._prompt_ids(choice) | (
            {"prompt_text": choice.job.prompt.text} if request.return_prompt_text else {}
        )

    def _usage_so_far(self) -> JsonObject:
        return usage(self._record.prompt_tokens, self._record.tokens, [choice.reply for choice in self._choices])

    def _usage(self) -> JsonObject:
        return {**self._usage_so_far(), "prompt_tokens_details": {"cached_tokens": self._record.cached_tokens}}

    def _progress(self) -> Progress:
        headers = self._record.trace_headers
        if session := self._record.scope.session_id:
            headers = {**headers, "X-Session-Id": session}
        for choice in self._choices:
            choice.job.headers = headers
        return self._follow(self._choices[0]) if len(self._choices) == 1 else self._follow_all()

    async def _follow(self, choice: _Choice) -> Progress:
        has_ended = False
        try:
            async for step in choice.steps:
                has_ended = has_ended or step.finish_reason is not None
                if events := self._read(choice, step):
                    yield choice, events
                if choice.reply.is_finished and not has_ended:
                    break  # a stop of ours; after the engine's own there may still be usage to read
            if not choice.reply.is_finished:
                raise EngineError("The engine's stream ended before the reply did. Try again.")
        except EngineError:
            if not choice.reply.is_finished:
                raise
        finally:
            await choice.steps.aclose()
            self._count_cached(choice)

    def _read(self, choice: _Choice, step: Step) -> list[Event]:
        reply = choice.reply
        if step.cached_tokens is not None:
            choice.cached_tokens = step.cached_tokens
        if self._request.echo and (choice.echo is None or step.prompt_logprobs):
            prompt, pieces = choice.job.prompt, choice.job.pieces
            choice.echo = echo_of(prompt.token_ids.tolist(), step.prompt_logprobs or (), pieces, prompt.text)
        if reply.is_finished:
            return []
        before = reply.token_count
        try:
            events = reply.feed(step.ids, step.logprobs or None)
        except RequestError as error:
            raise EngineError(f"The engine's tokens do not fit this model. Does it run another? ({error})") from None
        if step.finish_reason:
            events += reply.finish(step.finish_reason)
        self._record.add(
            reply.token_count - before + (step.unseen_tokens if reply.token_count else 0), events, choice.index
        )
        return events

    def _count_cached(self, choice: _Choice) -> None:
        """A prompt counts once, however many choices it has."""
        if choice.index % (self._request.n or 1) or not choice.reply.token_count:
            return
        prompt, cached = choice.job.prompt, choice.cached_tokens
        known = 0
        if prompt.embeds is None and prompt.encoder is None:
            owner = prompt.cache_salt, *(item.hash for item in prompt.media)
            known = self._prefixes.add(prompt.token_ids, owner)
        self._record.cached_tokens += known if cached is None else cached
        self._record.is_cache_estimated |= cached is None

    async def _follow_all(self) -> Progress:
        queue: asyncio.Queue[tuple[_Choice, list[Event]] | Exception | None] = asyncio.Queue(len(self._choices))

        async def pump(choice: _Choice) -> None:
            try:
                async with aclosing(self._follow(choice)) as progress:
                    async for item in progress:
                        await queue.put(item)
            except Exception as error:
                await queue.put(error)
            else:
                await queue.put(None)

        tasks = [asyncio.create_task(pump(choice)) for choice in self._choices]
        try:
            for _ in tasks:
                while (item := await queue.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            # An error's traceback holds these frames, so keeping one here would make a cycle around the prompt.
            item = None
            while not queue.empty():
                queue.get_nowait()
