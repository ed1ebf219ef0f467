"""Requests recorded from vLLM, replayed against our server."""

import json

import pytest

from tests.serving import serving
from tests.wide import corpus

pytestmark = corpus.needs_corpus
SAME = """chat_basic chat_cache_salt chat_sampling chat_special_in_content chat_tools_auto chat_truncate
chat_truncate_right chat_unknown_field cmpl cmpl_batch cmpl_ids detokenize tokenize_chat tokenize_chat_continue
tokenize_chat_tools tokenize_empty tokenize_prompt tokenize_strs""".split()
BOTH_REFUSE = """err_detokenize_huge err_detokenize_neg err_json err_max_tokens err_missing err_model err_named err_no_messages
err_salt err_surrogate err_temp err_template""".split()
ONLY_WE_REFUSE = ["detokenize_oov", "err_cmpl_oov", "err_role", "err_schema"]


@pytest.fixture(scope="module")
def replay():
    with serving(
        corpus.CORPUS / "models/smollm2", "--served-model-name", "m", "--permissive", "--call-format", "hermes"
    ) as client:

        def replay(name):
            pair = json.loads((corpus.ROOT / "wire/vllm-py" / f"{name}.json").read_text())
            body = pair["request"] if isinstance(pair["request"], str) else json.dumps(pair["request"])
            return pair, client.request(pair["method"], pair["path"], content=body)

        yield replay


def without_ids(response):
    if isinstance(response, list):
        return [without_ids(item) for item in response]
    return response | {"request_id": response.get("request_id", "").partition("-")[0]}


@pytest.mark.parametrize("name", SAME)
def test_same_response(replay, name):
    pair, response = replay(name)
    assert without_ids(response.json()) == without_ids(pair["response"])


@pytest.mark.parametrize("name", BOTH_REFUSE)
def test_same_status(replay, name):
    pair, response = replay(name)
    assert response.status_code == pair["status"] >= 400


@pytest.mark.parametrize("name", ONLY_WE_REFUSE)
def test_faults_that_are_not_copied(replay, name):
    pair, response = replay(name)
    assert (pair["status"], response.status_code) == (200, 400)


def assert_within(ours, theirs):
    """Every value of ours equals vLLM's, and it has no other but nulls. Generated ids and times differ."""
    if isinstance(ours, dict):
        for key in ours.keys() | theirs.keys():
            if key != "created" and not (key == "id" and "function" in ours):
                assert_within(ours.get(key), theirs.get(key))
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_within(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", ["derender_chat", "derender_chat_stop", "derender_cmpl", "derender_tools"])
def test_same_derendered_response(replay, name):
    pair, response = replay(name)
    assert_within(response.json(), pair["response"])


@pytest.mark.parametrize("name", ["chat_json_object", "chat_json_schema"])
def test_same_constraint(replay, name):
    pair, response = replay(name)
    ours, theirs = (it["sampling_params"]["structured_outputs"] for it in (response.json(), pair["response"]))
    assert ours == {key: value for key, value in theirs.items() if value}
