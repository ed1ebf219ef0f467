"""The real Hub client, against a stand-in that fails."""

import time

import pytest
from huggingface_hub import constants

from foreword import Frontend, LoadError
from tests.hub import stand_in_hub
from tests.models import oracle

OUTAGES = [
    ((500, {}), "the Hub answered 500"),
    ((200, {}, b"<html>Log in</html>"), "download failed"),
    ("silence", "Timeout"),
]


@pytest.fixture
def hub(folder, tmp_path):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with stand_in_hub(files | {"model.safetensors": b"weights", "modeling.py": b"code"}, tmp_path / "cache") as hub:
        yield hub


def test_neither_weights_nor_code_are_fetched(hub):
    assert Frontend.load("org/model").encode("hi").tolist() == oracle().encode("hi").ids
    fetched = {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path}
    assert fetched == {"config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.mark.parametrize(
    ("where", "failure", "reason"),
    [
        ("/resolve/", (401, {"X-Error-Code": "GatedRepo"}), "gated"),
        ("/", (401, {"X-Error-Code": "RepoNotFound"}), "no such folder or Hub repository"),
        ("/", (404, {"X-Error-Code": "RevisionNotFound"}), "no revision 'v2'"),
        ("/", (401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "HF_TOKEN is valid"),
        ("/", (403, {"X-Error-Message": "Access to this resource is disabled."}), "403 Access to this resource"),
    ],
)
def test_a_refusal_says_why(hub, where, failure, reason):
    hub.failures = {where: failure}
    with pytest.raises(LoadError, match=reason):
        Frontend.load("org/model@v2")


@pytest.mark.parametrize(("failure", "reason"), OUTAGES)
def test_in_an_outage_only_a_whole_cached_copy_is_used(hub, monkeypatch, tmp_path, failure, reason):
    Frontend.load("org/model")
    hub.failures, started = {"/api/models/": failure}, time.monotonic()
    if failure == "silence":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert Frontend.load("org/model").max_model_len == 4096
    next(tmp_path.rglob("config.json")).resolve().unlink()
    with pytest.raises(LoadError, match=f"no whole copy.*{reason}"):
        Frontend.load("org/model")
    assert time.monotonic() - started < 15
    hub.failures = {}
    assert Frontend.load("org/model").max_model_len == 4096


def test_a_cache_that_cannot_be_written_says_so(hub, tmp_path):
    (tmp_path / "cache").write_text("a file in its place")
    with pytest.raises(LoadError, match="HF_HUB_CACHE"):
        Frontend.load("org/model")
