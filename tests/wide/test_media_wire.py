"""Image requests recorded from vLLM, replayed against our server."""

import base64
import json

import msgspec
import pytest

from tests.serving import serving
from tests.wide import corpus

pytestmark = corpus.needs_corpus
SAME = "image image_two image_payload_metadata image_payload_none image_uuid text_only".split()


def recorded(name):
    return json.loads((corpus.ROOT / "wire/vllm-py-vlm" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def replay():
    with serving(corpus.CORPUS / "models/smolvlm", "--served-model-name", "m") as client:
        yield lambda name: (pair := recorded(name), client.post(pair["path"], json=pair["request"]))


@pytest.mark.parametrize("name", SAME)
def test_same_ids_and_features(replay, name):
    pair, response = replay(name)
    assert response.json()["token_ids"] == pair["response"]["token_ids"]
    ours, theirs = (it["features"] or {} for it in (response.json(), pair["response"]))
    for key in ("mm_placeholders", "mm_metadata"):
        assert ours.get(key) == theirs.get(key)
    assert bool(ours.get("kwargs_data")) == bool(theirs.get("kwargs_data"))


def test_tensors_are_laid_out_as_vllm_does(replay):
    features = replay("image_two")[1].json()["features"]
    ours, theirs = (
        msgspec.msgpack.decode(base64.b64decode(features["kwargs_data"]["image"][1])),
        recorded("kwargs_data_decoded"),
    )
    assert {name: (it["data"][1], it["field"]) for name, it in ours.items()} == {
        name: (it["data"][1], it["field"]) for name, it in theirs.items()
    }


def test_same_count(replay):
    pair, response = replay("tokenize_image")
    assert response.json() == pair["response"]


@pytest.mark.parametrize("name", ["err_bad_image", "image_truncate"])
def test_same_refusals(replay, name):
    pair, response = replay(name)
    assert response.status_code == pair["status"] == 400
