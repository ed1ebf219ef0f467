"""Sends a conversation turn by turn to a service that reuses all it can, and compares with one that has seen nothing."""

import asyncio
import json

from foreword import RequestError
from foreword.protocol.responses import to_json
from foreword.server.exchange import Exchange, Response

RENDER = "/v1/chat/completions/render"


class _Caught:
    async def respond(self, exchange, response):
        self.response = response

    def has_left(self):
        return False


def answer_to(service, body, path=RENDER):
    channel, exchange = _Caught(), Exchange("POST", path, b"", {}, False, id="x")
    response = service.answer(exchange, body, channel)
    if not isinstance(response, Response):
        asyncio.run(response)
        service.capacity.release(exchange)
        response = channel.response
    return response


def post(service, body, path=RENDER):
    """The status and the JSON of the answer."""
    response = answer_to(service, body, path)
    return response.status, json.loads(b"".join((response.body, *response.more)))


def uncached(front, body):
    """A salt of its own keeps it from all that is remembered."""
    request = json.loads(body)
    uncached.count = getattr(uncached, "count", 0) + 1
    try:
        prompt = front.chat(request | {"cache_salt": f"alone {uncached.count}", "model": "m"})
        answer = json.loads(to_json(front.generate_request(prompt, "chatcmpl-x")))
    except RequestError as error:
        return 400, error.message
    return 200, answer | {"cache_salt": request.get("cache_salt")}


def assert_as_uncached(service, front, body):
    status, answer = post(service, body)
    assert (status, answer if status == 200 else answer["error"]["message"]) == uncached(front, body)
    return answer
