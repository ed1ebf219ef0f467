"""schemathesis against the OpenAPI document of a server on loopback, with a scripted engine behind it."""

import time
from collections import Counter
from contextlib import contextmanager
from itertools import count

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.fuzz.fronts import new_folder
from tests.models import WEATHER, oracle_ids, user, write_model
from tests.scripted import ScriptedEngine
from tests.serving import serving

_CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
_REPLY = oracle_ids('<think>a</think>b<tool_call>{"name": "weather", "arguments": {}}</tool_call><|end|>')
_CHAT = {"messages": [user("hi")], "tools": [WEATHER]}
_PROMPT = {"prompt": "hi", "max_tokens": 50}
_GENERATED = {"choices": [{"token_ids": _REPLY}]}
# The document cannot say what makes sense, so few requests from it alone get far. Their fields also go into one that does.
_SENSIBLE = {
    **dict.fromkeys(["/v1/chat/completions", "/v1/chat/completions/render", "/tokenize", "/explain"], _CHAT),
    **dict.fromkeys(["/v1/completions", "/v1/completions/render"], _PROMPT),
    "/v1/chat/completions/derender": {"generate_response": _GENERATED, "chat_request": _CHAT},
    "/v1/completions/derender": {"generate_responses": [_GENERATED]},
    "/diff": {"a": _CHAT, "b": _CHAT},
}


@contextmanager
def _served(kind):
    """The model takes no media, so the server has nothing to fetch a URL with."""
    with ScriptedEngine() as engine:
        engine.play(_REPLY)
        with serving(write_model(new_folder()), "--engine", f"{kind}={engine.url}", "--log-level", "warning") as client:
            yield str(client.base_url), client.get("/openapi.json").json()


def _fuzz(operation, send, number, examples):
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])
    quietly = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}

    @seed(number)
    @settings(max_examples=examples, phases=[Phase.generate], **quietly)
    @given(cases.filter(lambda case: "//" not in repr(case.body)), st.randoms(use_true_random=True))  # no URLs
    def check(case, rng):
        send(case)
        if isinstance(case.body, dict) and operation.path in _SENSIBLE:
            fields = [it for it in case.body.items() if it[0] not in ("model", "messages")]
            for usual in ({}, {}, {}, {"stream": True}):
                case.body = _SENSIBLE[operation.path] | usual | dict(rng.sample(fields, min(len(fields), 3)))
                send(case)

    check()


def check_server(first_seed, seconds=0, examples=20):
    """Goes over every route, again and again for `seconds`. Counts the answers by status."""
    statuses, end = Counter(), time.monotonic() + seconds
    with _served(("vllm", "sglang")[first_seed % 2]) as (url, document), requests.Session() as session:
        session.trust_env = False
        operations = [it.ok() for it in schemathesis.openapi.from_dict(document).get_all_operations()]

        def send(case):
            response = case.call(base_url=url, session=session, timeout=20, allow_redirects=False)
            statuses[response.status_code] += 1
            case.validate_response(response, checks=_CHECKS)
            assert b"InternalServerError" not in response.content  # a stream has its status before it fails

        for number in count(first_seed):
            for operation in operations:
                _fuzz(operation, send, number, examples)
            if time.monotonic() > end:
                return statuses
