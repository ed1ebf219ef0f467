"""The library in C and Go programs."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from foreword import Frontend, RequestError
from tests.models import TOOLS_TEMPLATE, WEATHER, assistant, call, oracle_ids, reference_text, result, user, write_model
from tests.wide import corpus
from tests.wide.capi.programs import CHECKOUT, answer, build_library, compile_program, lines, run

pytestmark = pytest.mark.wide
HELLO = {"messages": [user("Hello!")]}
LARGE_STACK, SMALL_STACK = "8192", "32"  # KiB


def expected(request):
    text = reference_text(TOOLS_TEMPLATE, request["messages"], tools=request.get("tools"))
    return 0, text, oracle_ids(text)


def answers(host, model, requests, threads=1, stack=LARGE_STACK, **options):
    return list(map(answer, run(host, "answer", model, str(threads), stack, input=lines(requests), **options)))


def new_environment(folder):
    """An environment that borrows this one's dependencies, but not its Foreword. Gives Python and its packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/python", packages


def test_the_example(built, folder):
    output = "\n".join(run(compile_program(CHECKOUT / "examples/chat.c", built), folder))
    _, text, ids = expected(HELLO)
    head, _, events = output.partition("\nconstraint: none\n")
    assert head == f"{text}\n{len(ids)} tokens: {' '.join(map(str, ids))}"
    *texts, finish = [event for line in events.splitlines() for event in json.loads(line)]
    assert "".join(event["text"] for event in texts) == "Hi there. "
    assert finish == {"type": "finish", "reason": "stop", "stop_reason": "Bye"}


def test_through_dlopen(built, folder, tmp_path):
    subprocess.run(
        ["cc", f"-I{built}", Path(__file__).with_name("late.c"), "-ldl", "-o", tmp_path / "late"], check=True
    )
    output = run(tmp_path / "late", built / "libforeword.so", folder, "déjà vu")
    assert [list(map(int, line.split())) for line in output] == [oracle_ids("déjà vu")] * 2


def test_the_hosts_python_variables_and_locale_do_not_matter(host, tmp_path):
    model = write_model(tmp_path / "modèle")
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    environment = {"PYTHONHOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "LANG": "C.UTF-8"}
    assert answers(host, model, [HELLO], environment=environment) == [expected(HELLO)]


@pytest.mark.parametrize("stack", [LARGE_STACK, SMALL_STACK])
def test_eight_threads_start_together_and_agree(host, folder, stack):
    requests = [{"messages": [user(f"Question {n}: " + "où ça? " * n)], "tools": [WEATHER] if n % 2 else None} for n in range(150)]  # fmt: skip
    assert answers(host, folder, requests, 8, stack) == list(map(expected, requests)) * 8


@pytest.mark.parametrize("stack", [SMALL_STACK, "256", "1024", "6400"])
def test_deep_nesting_is_an_error_on_any_stack(host, folder, stack):
    deep = '{"a":' * 100_000 + "1" + "}" * 100_000
    requests = [
        b'{"messages": [{"role": "user", "content": "x", "extra": %s}]}' % deep.encode(),
        b'{"unknown": %s}' % deep.encode(),
        {**HELLO, "structured_outputs": {"json": deep}},
        {"messages": [user("x"), assistant("", tool_calls=[call(deep)]), result("y")]},
        HELLO,
    ]
    *refused, after = answers(host, folder, requests, stack=stack)
    assert [status for status, _, _ in refused] == [3, 3, 3, 3]
    assert after == expected(HELLO)


@pytest.mark.parametrize(("calls", "stack"), [(100_000, LARGE_STACK), (30_000, SMALL_STACK)])
def test_memory_stays_flat(host, folder, calls, stack):
    forced = {**HELLO, "tools": [WEATHER], "tool_choice": "required"}
    requests = [HELLO, forced, {"messages": [user("a\0b")]}, {"messages": []}, b"{", b'"\xff"'] * 5
    rows = [
        list(map(int, line.split())) for line in run(host, "repeat", folder, str(calls), stack, input=lines(requests))
    ]
    made, failed, resident, heap = zip(*rows, strict=True)
    # The least of three readings, as one may catch a thread of the library that has not yet ended.
    resident, heap = (min(readings[-3:]) - min(readings[1:4]) for readings in (resident, heap))
    print(f"{made[-1]} calls, {failed[-1]} failed: resident {resident:+} B, heap {heap:+} B")
    assert made[-1] >= calls and calls / 4 < failed[-1] < calls * 3 / 4
    assert heap < calls / 2  # the smallest allocation, lost by one kind of call, would come to four times this
    assert resident < 1 << 20


@pytest.mark.skipif(not corpus.IS_SET, reason="FOREWORD_TEST_DATA is not set")
@pytest.mark.parametrize("name", ["qwen3", "llama-3.1", "mistral-nemo-tekken"])
def test_the_corpus_gives_the_same_as_in_python(host, name):
    model, requests = corpus.CORPUS / "models" / name, corpus.conversations()
    front, accepted = Frontend.load(model), 0
    for request, found in zip(requests, answers(host, model, requests), strict=True):
        try:
            prompt = front.chat(request)
        except RequestError as error:
            assert found == (3, str(error), [])
        else:
            assert found == (0, prompt.text, prompt.token_ids.tolist())
            accepted += 1
    print(f"{accepted} of {len(requests)} accepted")
    assert accepted > 150


def test_from_a_wheel_and_then_with_its_environment_broken(folder, tmp_path):
    python, packages = new_environment(tmp_path / "an énvironment")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT], check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), packages, "zip")
    host = compile_program(Path(__file__).with_name("host.c"), build_library(python, tmp_path / "a library"))
    assert answers(host, folder, [HELLO]) == [expected(HELLO)]

    def problem():
        first, second = answers(host, folder, [HELLO, HELLO])
        assert first == second and first[0] == 2 and "`foreword capi`" in first[1]
        return first[1]

    (packages / "dependencies.pth").unlink()
    assert "No module named '_cffi_backend'" in problem()
    (packages / "foreword/__init__.py").write_text("__version__ = '99'")
    assert "99 is installed" in problem()
    python.unlink()
    assert "python is gone" in problem()


def test_in_a_python_without_foreword(built, folder, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    script = (
        "import ctypes, sys; handle = ctypes.c_void_p(); create = ctypes.CDLL(sys.argv[1]).foreword_tokenizer_create;"
        "print(create(sys.argv[2].encode(), None, ctypes.byref(handle), None), bool(handle))"
    )
    assert run(tmp_path / "bin/python", "-c", script, built / "libforeword.so", folder) == ["0 True"]


def test_in_a_python_that_has_used_a_capsule(built, folder):
    script = (
        "import ctypes, datetime, signal, sys; signal.alarm(60); datetime.datetime_CAPI.__class__;"
        "create = ctypes.CDLL(sys.argv[1]).foreword_tokenizer_create;"
        "print(create(sys.argv[2].encode(), None, ctypes.byref(ctypes.c_void_p()), None))"
    )
    assert run(sys.executable, "-c", script, built / "libforeword.so", folder) == ["0"]


def test_the_go_package(built, tmp_path):
    go = shutil.which("go") or shutil.which(CHECKOUT / ".cache/go/bin/go")
    assert go, "Go is missing. Run .ci/go."
    request = {"messages": [user("Is it cold in Tromsø?")], "tools": [WEATHER]}
    _, text, ids = expected(request)
    reply = oracle_ids('Voilà.<tool_call>{"name": "weather", "arguments": {"z": "Oslo"}}</tool_call><|end|>')
    write_model(tmp_path, reference={"request": request, "text": text, "ids": ids, "reply": reply})
    settings = {"CGO_ENABLED": "1", "CC": "cc", "PKG_CONFIG_PATH": str(built), "FOREWORD_TEST_MODEL": str(tmp_path)}
    # Go's cache does not notice that pkg-config's answer has changed, but it does notice these flags.
    settings["CGO_CFLAGS"] = f"-I{built}"
    subprocess.run([go, "test", "-count=1", "-vet=all"], cwd=CHECKOUT / "go", env=os.environ | settings, check=True)
    assert subprocess.check_output([Path(go).with_name("gofmt"), "-l", CHECKOUT / "go"]) == b""
