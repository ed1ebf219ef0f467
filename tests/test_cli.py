"""The commands, as a user runs them."""

import json
import os
import pty
import re
import subprocess
import sys
from inspect import signature

import pytest

from foreword import Frontend
from foreword.cli.commands import info
from tests.models import PLAIN_TEMPLATE, TOOLS_TEMPLATE, WEATHER, oracle, oracle_ids, reference_text, system, user

MESSAGES = [system("Be brief."), user("hé")]
EXPECTED = reference_text(TOOLS_TEMPLATE, MESSAGES)


def run(*arguments, input=b"", status=0):
    done = subprocess.run([sys.executable, "-m", "foreword", *map(str, arguments)], input=input, capture_output=True)
    assert done.returncode == status, done.stderr
    assert b"Traceback" not in done.stderr
    return (done.stderr if status else done.stdout).decode()


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([sys.executable, "-m", "foreword", *map(str, arguments)], stdout=theirs, env=environment, check=True)
    return os.read(ours, 1 << 16).decode()


def test_render_from_an_argument_a_file_and_standard_input(folder, tmp_path):
    path = tmp_path / "request.json"
    path.write_text("\n" + json.dumps({"messages": MESSAGES}, indent=2) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert run("render", folder, "hé", "--system", "Be brief.") == EXPECTED
    assert run("render", folder, "--file", path) == EXPECTED
    printed = json.loads(run("render", folder, "--json", input=json.dumps(MESSAGES).encode()))
    assert (printed["text"], printed["token_ids"]) == (EXPECTED, oracle_ids(EXPECTED))


def test_loading_options(folder):
    printed = run("render", folder, "<s>", "--chat-template", PLAIN_TEMPLATE, "--permissive", "--json")
    assert json.loads(printed)["token_ids"] == oracle_ids(reference_text(PLAIN_TEMPLATE, [user("<s>")]))


def test_the_flags_are_the_librarys_options_with_its_defaults():
    """They are written out again, so that help need not import the library."""
    flags = info.make_context("info", ["model"]).params
    options = {it.name: it.default for it in signature(Frontend.load).parameters.values() if it.kind == it.KEYWORD_ONLY}
    assert flags == options | {"model": "model", "as_json": False}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "foreword", "--help"]
    imported = set(re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr))
    assert imported & {"click", "numpy", "msgspec", "jinja2", "fastokens", "huggingface_hub", "asyncio"} == {"click"}


def test_tokenize_and_detokenize(folder):
    ids = oracle().encode("a\nb é").ids
    assert run("tokenize", folder, input="a\r\nb é".encode("utf-8-sig")).split() == list(map(str, ids))
    assert run("detokenize", folder, *ids) == "<s>a\nb é"
    printed = run("tokenize", folder, "--json", "--keep-newlines", "--no-add-special-tokens", input=b"a\r\nb")
    assert json.loads(run("detokenize", folder, "--json", input=printed.encode())) == {"prompt": "a\r\nb"}


def test_info(folder):
    template = json.loads(run("info", folder, "--json"))["template"]
    cannot = {name for name, works in template["supports"].items() if not works}
    assert cannot == {"developer_role", "earlier_reasoning", "documents", "image", "audio", "video"}
    assert template["options"] == ["enable_thinking"]
    assert "4096" in run("info", folder)


def test_a_pipe_gets_utf8_whatever_the_code_page(folder, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "語" in run("info", folder, "--chat-template", "{{ 語 }}" + PLAIN_TEMPLATE)


def test_explain(folder):
    request = json.dumps([{"role": "developer", "content": "Be brief."}, user("hé")])
    assert json.loads(run("explain", folder, request, "--json"))["token_ids"] == oracle_ids(EXPECTED)
    table, _, notes = run("explain", folder, input=request.encode()).partition("\n\n")
    tokens = {line.split()[0]: int(line.split()[1]) for line in table.splitlines()[1:]}
    assert tokens.pop("total") == sum(tokens.values()) == len(oracle_ids(EXPECTED))
    assert tokens["messages[1]"] == len(oracle_ids("hé"))
    assert "messages[0].role: sent as 'system'" in notes


def test_diff_names_the_first_token_and_its_field(folder, tmp_path):
    tools = [WEATHER, {"type": "function", "function": {"name": "\x9bclock"}}]
    a, b = (json.dumps({"messages": MESSAGES, "tools": order}) for order in (tools, tools[::-1]))
    ids = [oracle_ids(reference_text(TOOLS_TEMPLATE, MESSAGES, tools=order)) for order in (tools, tools[::-1])]
    shared = next(at for at, (first, second) in enumerate(zip(*ids, strict=True)) if first != second)
    (tmp_path / "a.json").write_text(a + "\n", encoding="utf-8-sig", newline="\r\n")
    printed = run("diff", folder, tmp_path / "a.json", "-", input=b.encode())
    assert f"{shared} tokens are shared" in printed
    assert all(f"(id {side[shared]}) from tools[0]" in printed for side in ids)
    assert "\x9b" not in printed
    assert json.loads(run("diff", folder, tmp_path / "a.json", a, "--json"))["equal"]


def test_batch_needs_no_extra_and_ends_with_a_histogram(folder, tmp_path):
    chats = [[user("a")], [user("a")], [{"role": "robot"}], [user("many words " * 40)]]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    program = "import sys; sys.modules.update(pyarrow=None, ray=None); from foreword.cli import main; main()"
    command = [sys.executable, "-c", program, "batch", folder, "in.jsonl", "out.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    lengths = [len(oracle_ids(reference_text(TOOLS_TEMPLATE, chats[at]))) for at in (0, 1, 3)]
    buckets = [list(map(int, found)) for found in re.findall(r"(\d+) - (\d+) +(\d+)", done.stdout)]
    assert [rows for _, _, rows in buckets] == [sum(low <= it <= high for it in lengths) for low, high, _ in buckets]
    assert sum(rows for _, _, rows in buckets) == 3
    assert f"3 rows, {sum(lengths)} tokens" in done.stdout
    assert "line 3: messages[0].role" in done.stderr
    assert "Rejected 1 of 4 rows: out.jsonl.errors" in done.stderr


def test_a_terminal_gets_colour_and_no_escape_from_the_text(folder):
    printed = on_a_terminal("render", folder, "\x1b[2J[red]a<|end|>")
    assert "\x1b[2J" not in printed
    assert r"\x1b[2J[red]a<|end|>" in printed
    assert printed.count("\x1b[36m\x1b[1m<|end|>") == 1
    assert "\x1b[" in on_a_terminal("tokenize", folder, "hi")


@pytest.mark.parametrize(
    ("arguments", "input", "reason"),
    [
        (["render"], b'{"messages": [{"role": "bogus"}]}', "messages[0].role"),
        (["render"], b'{\r\n"messages": [1 2]}', "not valid JSON at line 2, column 16"),
        (["render"], b'{"messages": []}\n{"messages": []}\n', "foreword batch"),
        (["render"], b"""'[{"role": "user", "content": "a"}]'\r\n""", "must start with { or ["),
        (["tokenize", __file__], b"", "write --file"),
        (["detokenize"], b"\r\n", "empty"),
        (["render"], b"", "empty"),
        (["render", "request.json"], b"", "--file request.json"),
        (["render", "--file", "nope.json"], b"", "Cannot read nope.json"),
        (["tokenize"], "hi".encode("utf-16"), "Out-File -Encoding utf8"),
        (["detokenize", "1", "x"], b"", "not a token id"),
        (["detokenize", "99999"], b"", "outside the vocabulary"),
        (["diff", '[{"role": "user", "content": "a"}]', "-"], b"[{}]", "Request B: messages[0].role"),
        (["batch", "nope.jsonl", "out.jsonl"], b"", "Cannot read nope.jsonl"),
        (["serve", "--lora-modules", "nameless"], b"", "name=path"),
    ],
)
def test_errors_are_one_clear_line(folder, arguments, input, reason):
    assert reason in run(arguments[0], folder, *arguments[1:], input=input, status=1)
