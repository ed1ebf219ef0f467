"""Requests recorded from vLLM, replayed against our server."""

import json

import pytest

from tests.serving import serving
from tests.wide import corpus

pytestmark = corpus.needs_corpus
SAME = """chat_basic chat_cache_salt chat_sampling chat_special_in_content chat_tools_auto chat_truncate
chat_truncate_right chat_unknown_field cmpl cmpl_batch cmpl_ids detokenize tokenize_chat tokenize_chat_continue
tokenize_chat_tools tokenize_empty tokenize_prompt tokenize_strs""".split()
BOTH_REFUSE = """err_detokenize_huge err_detokenize_neg err_json err_max_tokens err_missing err_model err_no_messages
err_salt err_surrogate err_temp err_template""".split()
ONLY_WE_REFUSE = ["detokenize_oov", "err_cmpl_oov", "err_role"]


@pytest.fixture(scope="module")
def replay():
    with serving(corpus.CORPUS / "models/smollm2", "--served-model-name", "m", "--permissive") as client:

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
