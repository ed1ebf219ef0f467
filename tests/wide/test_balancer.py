"""Two replicas behind a real nginx, with the configuration in docs/deployment.md."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.models import TOOLS_TEMPLATE, oracle_ids, reference_text, user
from tests.scripted import ScriptedEngine, wait_until
from tests.serving import free_port, metric, openai_client, serving

pytestmark = pytest.mark.wide
PAGE = Path(__file__).parents[2] / "docs/deployment.md"
RENDER = "/v1/chat/completions/render"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_nginx(folder, ports):
    documented = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.S)[1]
    http = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda it: str(ports[it[0]]), documented)
    scratch = "".join(f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {scratch}\n{http} }}")
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "Install nginx."
    return subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"])


@pytest.fixture
def fleet(folder, tmp_path):
    with ExitStack() as stack:
        engine = stack.enter_context(ScriptedEngine())
        flags = "--served-model-name", "m", "--max-model-len", 10**7, "--engine", f"vllm={engine.url}"
        replicas = [stack.enter_context(serving(folder, *flags)) for _ in range(2)]
        ports = {"8001": replicas[0].base_url.port, "8002": replicas[1].base_url.port, "8080": free_port()}
        stack.callback(stack.enter_context(start_nginx(tmp_path, ports)).kill)
        wait_until(lambda: is_listening(ports["8080"]))
        client = httpx.Client(base_url=f"http://127.0.0.1:{ports['8080']}", timeout=60, trust_env=False)
        yield SimpleNamespace(client=stack.enter_context(client), replicas=replicas, engine=engine)


def test_a_session_keeps_to_one_replica_until_that_leaves(fleet):
    def render(text):
        answer = fleet.client.post(RENDER, json={"messages": [user(text)]}, headers={"X-Session-Id": "s"})
        assert answer.json()["token_ids"] == oracle_ids(reference_text(TOOLS_TEMPLATE, [user(text)]))

    for text in ("a", "b", "c", "d", "e", "f", "g", "word " * 250_000):  # the last is past nginx's own limit
        render(text)
    counts = [metric(replica, "requests_total", route=RENDER) for replica in fleet.replicas]
    assert sorted(counts) == [0, 8]
    chosen = fleet.replicas[counts.index(8)].process
    chosen.terminate()
    chosen.wait(30)
    render("h")


def test_a_stream_is_not_held_back_and_a_client_that_leaves_stops_the_engine(fleet):
    fleet.engine.play(oracle_ids("hello there"), "hang")
    with openai_client(fleet.client).chat.completions.create(model="m", messages=[user("hi")], stream=True) as stream:
        assert "hello there".startswith(next(text for chunk in stream if (text := chunk.choices[0].delta.content)))
        assert fleet.engine.running == 1
    wait_until(lambda: fleet.engine.running == 0)


def test_the_playground_may_post_and_another_site_may_not(fleet):
    def status(origin):
        return fleet.client.post("/tokenize", json={"prompt": "a"}, headers={"Origin": origin}).status_code

    assert (status(str(fleet.client.base_url)), status("https://other.example")) == (200, 403)
