"""Each extra alone in a new environment, and a base install of the oldest versions that it allows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.models import TOOLS_TEMPLATE, image_part, noise, oracle_ids, reference_text, user
from tests.scripted import ScriptedEngine
from tests.serving import serving
from tests.test_telemetry import collector  # noqa: F401 - a fixture
from tests.wide.capi import programs

pytestmark = pytest.mark.wide
CHECKOUT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = {"messages": [user("hi")]}
HI_IDS = oracle_ids(reference_text(TOOLS_TEMPLATE, HI["messages"]))


def install(environment, extra, *options):
    """Its `foreword` command. uv takes seconds where pip takes minutes."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--python", environment, *links, *options, f"{CHECKOUT}[{extra}]"], check=True
    )
    return environment / "bin/foreword"


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # each start would compile every module again
    monkeypatch.chdir(tmp_path)
    Path("image.json").write_text(json.dumps([user([image_part(noise())])]))
    Path("in.jsonl").write_text(json.dumps(HI))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return install(tmp_path_factory.mktemp("base") / "venv", "", "--resolution", "lowest-direct")


@pytest.fixture
def with_extra(tmp_path):
    return lambda extra: install(tmp_path / "venv", extra, "--constraint", CHECKOUT / "constraints.txt")


def test_the_oldest_versions_load_from_the_hub_and_serve(base, folder):
    with serving(folder, SMOLLM, program=[base]) as client:
        ours = client.post("/v1/chat/completions/render", json=HI | {"model": str(folder)})
        hubs = client.post("/detokenize", json={"model": SMOLLM, "tokens": [19556, 905]})
    assert (ours.json()["token_ids"], hubs.json()["prompt"]) == (HI_IDS, "Hello world")


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("media", "render MODEL --file image.json"),
        ("batch", "batch MODEL in.jsonl out.parquet"),
        ("capi", "capi --out build"),
        ("local", "serve MODEL --port 0 --engine local"),
        ("otel", "serve MODEL --port 0 --otlp-traces-endpoint http://127.0.0.1:0"),
    ],
)
def test_a_missing_extra_names_itself(base, vision_folder, extra, command):
    arguments = [vision_folder if word == "MODEL" else word for word in command.split()]
    done = subprocess.run([base, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert f"foreword[{extra}]" in done.stderr
    assert "Traceback" not in done.stderr


def test_media(with_extra, vision_folder):
    printed = subprocess.check_output([with_extra("media"), "render", vision_folder, "-f", "image.json", "--json"])
    assert json.loads(printed)["token_ids"].count(*oracle_ids("<|image|>")) == 4


def test_batch(with_extra, folder):
    subprocess.run([with_extra("batch"), "batch", folder, "in.jsonl", "out.parquet"], check=True)
    assert pq.read_table("out.parquet")["input_ids"].to_pylist() == [HI_IDS]


def test_capi(with_extra, folder, tmp_path):
    built = programs.build_library(with_extra("capi").with_name("python"), tmp_path / "build")
    lines = programs.run(programs.compile_program(CHECKOUT / "examples/chat.c", built), folder)
    assert "Hello!<|end|>" in lines


def test_local(with_extra):
    with serving(SMOLLM, "--engine", "local", program=[with_extra("local")]) as client:
        response = client.post("/v1/chat/completions", json=HI | {"structured_outputs": {"choice": ["Rome"]}})
    assert response.json()["choices"][0]["message"]["content"] == "Rome"


def test_otel(with_extra, folder, collector):  # noqa: F811
    options = ["--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    program = [with_extra("otel")]
    with (
        ScriptedEngine() as engine,
        serving(folder, f"--engine=vllm={engine.url}", *options, program=program) as client,
    ):
        engine.play(oracle_ids("a"))
        client.post("/v1/chat/completions", json=HI).raise_for_status()
    assert b"gen_ai.usage.input_tokens" in b"".join(collector.bodies)


def test_uvloop(with_extra, folder):
    with serving(folder, program=[with_extra("uvloop")]) as client:
        assert client.post("/tokenize", json=HI).json()["tokens"] == HI_IDS
        assert any("uvloop" in Path(it.path).parent.name for it in psutil.Process(client.process.pid).memory_maps())
