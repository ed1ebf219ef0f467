"""A template that goes past a limit gets a quick 400, in a process that has little memory and time to spare."""

import json
import subprocess
import sys

import pytest

from tests.models import user, write_model

# It reads bodies by line, and prints each one's status and message.
_CAPPED = """
import json, resource, sys, time
import psutil
from foreword import Frontend
from foreword.chat import probes
from foreword.server import App
from foreword.template import template
from tests.growing import post

template._BASE_SECONDS = probes._MAX_LEARNING_SECONDS = 0.2  # so that the cases which use it all are quick
app = App({"m": Frontend.load(sys.argv[1], trust_request_chat_template=True)})
post(app, b'{"messages": [{"role": "user", "content": "starts a thread"}], "chat_template": "{{ messages }}"}')
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20), resource.RLIM_INFINITY))
for body in sys.stdin.buffer:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 4, resource.RLIM_INFINITY))
    status, answer = post(app, body)
    print(json.dumps([status, answer.get("error", {}).get("message")]), flush=True)
"""
_STOCK = (
    "{% for m in messages %}{{ m.content | replace('a', name | default('a')) | indent(width | default(0), true) }}{% endfor %}"
    "{{ '-' * rule | default(0) }}{% for _ in range(rounds | default(0)) %}{% for _ in range(rounds) %}{% endfor %}{% endfor %}"
    "{{ words | default([]) | join(name | default('')) }}{{ extra | default(0) | tojson(indent=4) }}"
)


def deep(value, depth):
    return [deep(value, depth - 1)] if depth else value


ARGUMENTS = {
    "padding": {"width": 10**12},
    "repeat": {"rule": 10**12},
    "loops": {"rounds": 99_999},
    "replace": {"name": "b" * 200_000},
    "join": {"name": "b" * 700, "words": [""] * 200_000},
    "nesting": {"extra": deep([0] * 400_000, 300)},
}
_VALUES = "{% set text = 'a' * 3000000 %}{% set ns = namespace(v=0) %}"
TEMPLATES = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "recursion": "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}",
    "repeat": "{{ text * 999 }}",
    "power": "{{ 9 ** (9 ** 99) }}",
    "padding": "{{ text.ljust(10 ** 12) }}",
    "replace": "{{ text | replace('a', text) }}",
    "join": "{{ range(99999) | join(text) }}",
    "format": "{{ '{0:{1}{1}{1}}'.format(1, 999) }}",
    "nesting": "{% for a in range(99) %}{% set ns.v = [ns.v, ns.v] %}{% endfor %}{{ ns.v }}",
    "output": "{% for a in range(99999) %}{{ text[:60000] }}{% endfor %}",
    "values in a chain": "{% for a in range(99999) %}{% set ns.v = namespace(a=ns.v, b=text[a:]) %}{% endfor %}",
    "values on the stack": "{% macro m(x) %}{{ m(x[1:]) }}{% endmacro %}{{ m(text ~ '🦩') }}",
    "values in a row": "{{ [" + "text[1:], " * 999 + "] }}",
    "values in a filter": "{{ range(99999) | map('center', 60000) | list | length }}",
    "steps in a row": "{{ text.count('aa') }}" * 999,
    "a slow filter": "{{ text[:999999] | wordwrap(1) }}",
    "equal hashes": "{{ dict.fromkeys(range(0, (2 ** 61 - 1) * 99999, 2 ** 61 - 1)) | length }}",
    "many probes": "{% for a in range(99999) %}{% endfor %}{{ role in " + str([f"r{it}" for it in range(999)]) + " }}",
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("capped"), template=_STOCK, config={})
    with subprocess.Popen([sys.executable, "-c", _CAPPED, folder], stdin=-1, stdout=-1, text=True) as process:

        def ask(**fields):
            print(json.dumps({"messages": [user("a" * 5000)], **fields}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or '[0, "the process went past its cap"]')

        yield ask


def assert_refused(answer):
    assert (answer[0], "went past its budget" in answer[1]) == (400, True), answer


def test_within_the_limits(ask):
    assert ask(chat_template_kwargs={"width": 9, "rule": 80, "rounds": 9, "extra": deep(0, 9)}) == [200, None]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_of_a_stock_template(ask, name):
    assert_refused(ask(chat_template_kwargs=ARGUMENTS[name]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_from_a_request(ask, name):
    assert_refused(ask(chat_template=_VALUES + TEMPLATES[name]))
