"""The commands, as a user runs them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.models import PLAIN_TEMPLATE, TOOLS_TEMPLATE, oracle, oracle_ids, reference_text, system, user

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
        (["render"], b'{"messages": ', "not valid JSON"),
        (["render"], b"", "empty"),
        (["render", "request.json"], b"", "--file request.json"),
        (["render", "--file", "nope.json"], b"", "Cannot read nope.json"),
        (["tokenize"], "hi".encode("utf-16"), "not UTF-8"),
        (["detokenize", "1", "x"], b"", "not a token id"),
        (["detokenize", "99999"], b"", "outside the vocabulary"),
        (["serve", "--lora-modules", "nameless"], b"", "name=path"),
    ],
)
def test_errors_are_one_clear_line(folder, arguments, input, reason):
    assert reason in run(arguments[0], folder, *arguments[1:], input=input, status=1)
