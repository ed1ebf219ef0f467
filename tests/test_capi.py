"""The parts of the C library that need no compiler."""

import json
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from foreword import LoadError, RequestError
from foreword.capi import models
from foreword.capi.bridge import describe
from foreword.capi.build import BuildError, build
from foreword.capi.wire import constraint_json
from tests.models import WEATHER, user

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORCED = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the library builds on Linux only")


def constraint(front, form, **fields):
    pair = constraint_json(front.chat({"messages": [user("hi")], **fields}).constraint, form)
    return pair and (json.loads(pair)[0], json.loads(json.loads(pair)[1]))


def test_a_schema_is_a_kind_and_a_string(front):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    assert constraint(front, "auto", response_format=wanted) == ("json_schema", SCHEMA)
    assert constraint(front, "auto", response_format={"type": "json_object"}) == ("json_schema", {"type": "object"})
    assert constraint(front, "json_schema", **FORCED) == ("json_schema", WEATHER["function"]["parameters"])
    assert constraint(front, "json_schema", tools=[WEATHER], parallel_tool_calls=False) is None


@pytest.mark.parametrize("form", ["auto", "structural_tag", "llguidance"])
@pytest.mark.parametrize(("fields", "word"), [(FORCED, "weather"), ({"structured_outputs": {"regex": "x+y"}}, "x+y")])
def test_other_constraints_are_structural_tags(front, form, fields, word):
    kind, value = constraint(front, form, **fields)
    assert (kind, value["type"]) == ("structural_tag", "structural_tag")
    assert word in json.dumps(value)


def test_a_lark_grammar_is_not_passed_off_as_ebnf(front):
    assert constraint(front, "auto", structured_outputs={"grammar": 'root ::= "a"'})[0] == "structural_tag"
    with pytest.raises(RequestError, match="Lark"):
        constraint(front, "auto", structured_outputs={"grammar": 'start: "a"'})


def test_options_are_those_of_load(folder):
    options = {"max_model_len": 77, "chat_template": "{{ x }}{{ messages[0].content }}", "default_chat_template_kwargs": {"x": "y"}, "call_format": "hermes", "revision": None}  # fmt: skip
    front = models.load(str(folder / "tokenizer.json"), json.dumps(options).encode()).front
    assert (front.max_model_len, front.chat({"messages": [user("hi")]}).text) == (77, "yhi")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (b'{"permissive": "false"}', LoadError, "permissive: Expected `bool`"),
        (b'{"chat_template": 3}', LoadError, "chat_template: Expected `str`"),
        (b'{"constraint_format": "x"}', LoadError, "constraint_format"),
        (b'{"model": "x"}', LoadError, "no option 'model'. Choose from revision"),
        (b'{"media_limits": {"max_item": 1}}', LoadError, "media_limits: there is no key 'max_item'"),
        (b"[]", RequestError, "options_json: it must be a JSON object"),
        (b"{", RequestError, "options_json: it must be a JSON object"),
    ],
)
def test_bad_options_are_named(folder, options, error, words):
    with pytest.raises(error, match=words):
        models.load(str(folder), options)


def test_a_path_is_loaded_once_and_few_are_kept(folder, tmp_path, monkeypatch):
    def load_in(name):
        shutil.copytree(folder, tmp_path / name / "m", dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(models.load_once, [b"m"] * 4)
        assert all(other is first for other in others)
        return first

    loaded = [load_in(str(number)) for number in range(9)]
    assert len(set(map(id, loaded))) == 9
    assert load_in("8") is loaded[8]
    assert load_in("0") is not loaded[0]


def test_unforeseen_errors_have_a_status_and_quote_nothing():
    assert describe(KeyError("a secret"), "render") == (99, "Unexpected KeyError in render.")
    assert describe(MemoryError(), "render")[0] == 4
    assert describe(RecursionError(), "render")[0] == 3


@linux_only
def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cffi", None)
    with pytest.raises(BuildError, match=r"pip install 'foreword\[capi\]'"):
        build(tmp_path)


@linux_only
def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="Install gcc or clang"):
        build(tmp_path)


@linux_only
def test_missing_headers_and_libpython_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "true")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(BuildError, match="Install Python's headers"):
        build(tmp_path)
    (tmp_path / "Python.h").touch()
    with pytest.raises(BuildError, match=r"no shared libpython.*--enable-shared"):
        build(tmp_path)
