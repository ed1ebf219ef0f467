"""The examples of the README and the docs, run as docs/contributing.md describes; and what the docs must cover."""

import inspect
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

from foreword import Frontend
from foreword.cli.commands import foreword
from tests.serving import free_port

pytestmark = pytest.mark.wide
CHECKOUT = Path(__file__).parents[2]
PAGES = {
    str(it.relative_to(CHECKOUT)): it.read_text()
    for it in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
}
LANGUAGES = {"sh": "sh", "bash": "sh", "shell": "sh", "python": "python", "py": "python"}
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.M | re.S)
NOT_RUN = r"# Not run in CI: \S.*"


def examples(text):
    """The line, language and code of each one that must run."""
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block[3])
        if block[2] in LANGUAGES and not re.match(NOT_RUN, code):
            yield text.count("\n", 0, block.start()) + 1, LANGUAGES[block[2]], code


def script(text, folder):
    """One shell script for a page, which runs its Python examples from files."""
    steps, program = [f"source {shlex.quote(str(Path(__file__).with_name('examples.sh')))}"], ""
    for line, language, code in examples(text):
        steps.append(f"echo '--- the example at line {line}'")
        if language == "sh":
            steps.append(re.sub(rf"^.*{NOT_RUN}$| &$", "", code, flags=re.M))
        else:
            assert not re.search(r"\bray\b", code), "Ray may start only through the fixture in test_batch.py."
            program = code if re.search(r"^(import|from) ", code, re.M) else program + code
            (folder / f"line_{line}.py").write_text(program)
            steps.append(f"python line_{line}.py")
    return "\n".join(steps)


def run_page(text, folder):
    """Its exit status and output."""
    ports = defaultdict(lambda: str(free_port()))
    text = re.sub(r"(localhost:|127\.0\.0\.1:|--port[ =])(\d+)", lambda it: it[1] + ports[it[2]], text)
    text = re.sub(r"--host[ =][\w.:]+", "--host 127.0.0.1", text)
    text = text.replace("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct")
    (folder / "examples").symlink_to(CHECKOUT / "examples")
    (folder / "smollm2.gguf").symlink_to(CHECKOUT / ".cache/smollm2.gguf")
    programs = Path(sys.executable).parent
    environment = os.environ | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "BIN": str(programs),
        "CHECKOUT": str(CHECKOUT),
        "DEFAULT_PORT": ports["8000"],
        "OMP_NUM_THREADS": "1",
    }
    with (folder / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen(
            ["bash", "-c", script(text, folder)], cwd=folder, env=environment, process_group=0, **streams
        )
        try:
            shell.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return shell.returncode, (folder / "output").read_text(errors="replace")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if any(examples(text))])
def test_the_examples_run(page, tmp_path):
    status, output = run_page(PAGES[page], tmp_path)
    assert status == 0, output[-4000:]


@pytest.mark.parametrize(
    "example",
    ["python\nassert False", "sh\nfalse | cat\ntrue", "sh\npip install '.[nope]'", "sh\nforeword serve ./nope"],
)
def test_a_wrong_example_fails(example, tmp_path):
    assert run_page(f"```{example}\n```", tmp_path)[0] == 1


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_has_one_to_each_page():
    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", text)):
            target = (CHECKOUT / page).parent / path if path else CHECKOUT / page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page}: {path}#{anchor}")
    assert broken == []
    assert [page for page in PAGES if f"({page})" not in PAGES["README.md"]] == ["README.md"]


def test_the_reference_has_every_public_name_and_option(front):
    modules = ["foreword", *(f"foreword.{name}" for name in ("batch", "engines", "reply", "server", "telemetry"))]
    names = {name for module in modules for name in import_module(module).__all__}
    names |= {name for name in dir(front) if not name.startswith("_")}
    loading = inspect.signature(Frontend.load).parameters.keys()
    commands = [foreword, *foreword.commands.values()]
    flags = [{*it.opts, *it.secondary_opts} for command in commands for it in command.params if it.name not in loading]
    header = (CHECKOUT / "src/foreword/capi/shim/foreword.h").read_text()
    names |= {*loading, *re.findall(r"\bforeword_(\w+)\(", header)}
    code = " ".join(re.findall(r"`([^`\n]+)`", BLOCK.sub("", "\n".join(PAGES.values()))))
    words = set(re.findall(r"[\w-]+", code))
    assert names - words == set()
    assert [it for it in flags if min(it).startswith("-") and not it & words] == []
