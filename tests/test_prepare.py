"""Text, ids, embeddings and encoder-decoder pairs."""

import base64
import io
import pickle

import numpy as np
import pytest
import safetensors.numpy

from foreword import Frontend, RequestError
from tests.models import NAMED, oracle, oracle_ids, user, write_model

TEXT = "The Quick brown fox jumps over the lazy dog"
EMBEDS = np.arange(24, dtype=np.float32).reshape(3, 8)


def refusal(front, prompt, **options):
    with pytest.raises(RequestError) as caught:
        front.prepare(prompt, **options)
    return caught.value


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


class TestTextAndIds:
    def test_a_batch_may_mix_kinds(self, front):
        prompts = front.prepare(
            [TEXT, [9, 10], {"prompt_token_ids": np.array([11]), "cache_salt": "b"}], cache_salt="a"
        )
        assert [it.token_ids.tolist() for it in prompts] == [oracle().encode(TEXT).ids, [9, 10], [11]]
        assert [it.cache_salt for it in prompts] == ["a", "a", "b"]

    def test_options_for_one_call(self, front):
        assert front.prepare(TEXT, add_special_tokens=False).token_ids.tolist() == oracle_ids(TEXT)
        assert front.prepare(TEXT, do_lower_case=True).token_ids.tolist() == oracle().encode(TEXT.lower()).ids
        assert 4 in front.prepare("<|end|>").token_ids
        assert 4 not in front.prepare("<|end|>", split_special_tokens=True).token_ids

    def test_a_sentence_transformers_config_asks_for_lower_case(self, tmp_path):
        front = Frontend.load(write_model(tmp_path, sentence_bert_config={"do_lower_case": True}))
        assert front.prepare(TEXT).token_ids.tolist() == oracle().encode(TEXT.lower()).ids

    @pytest.mark.parametrize("side", ["left", "right"])
    def test_the_tokenizer_names_the_side_unless_the_request_does(self, tmp_path, side):
        front = Frontend.load(write_model(tmp_path, "wordpiece", tokenizer_config={**NAMED, "truncation_side": side}))
        for asked in (None, "left", "right"):
            reference = type(oracle()).from_str(oracle("wordpiece").to_str())
            reference.enable_truncation(5, direction=asked or side)
            text, ids = front.prepare([TEXT, [*range(10, 20)]], truncate_prompt_tokens=5, truncation_side=asked)
            assert text.token_ids.tolist() == reference.encode(TEXT).ids
            assert ids.token_ids[0] == (15 if (asked or side) == "left" else 10)

    @pytest.mark.parametrize(
        ("prompt", "param"),
        [
            ([10**6], "prompt"),
            ([-1], "prompt"),
            ([1.5], "prompt"),
            ([], "prompt"),
            (None, "prompt"),
            (["a", [2**70]], "prompt[1]"),
            ({"prompt": 1}, "prompt.prompt"),
            ({"promt": "a"}, "prompt.promt"),
            ({"prompt": "a", "prompt_token_ids": [1]}, "prompt"),
            ({"prompt": "a", "cache_salt": 1}, "cache_salt"),
            ({"prompt_embeds": EMBEDS}, "prompt.prompt_embeds"),
            ({"encoder_prompt": "a", "decoder_prompt": "b"}, "prompt.encoder_prompt"),
            ({"prompt": "a", "multi_modal_data": {"image": b"a"}}, "prompt.multi_modal_data.image[0]"),
        ],
    )
    def test_refusals_name_the_field(self, front, prompt, param):
        assert refusal(front, prompt).param == param


class TestEmbeddings:
    @pytest.fixture(scope="class")
    @classmethod
    def front(cls, tmp_path_factory):
        folder = write_model(tmp_path_factory.mktemp("embeds"), config={"hidden_size": 8, "vocab_size": 700})
        (folder / "tokenizer.json").unlink()
        return Frontend.load(folder, skip_tokenizer_init=True, enable_prompt_embeds=True)

    def test_without_a_tokenizer_ids_work_and_text_is_refused(self, front):
        assert front.prepare([699]).token_ids.tolist() == [699]
        assert "tokenizer" in str(refusal(front, "a"))
        assert refusal(front, [700]).param == "prompt"

    @pytest.mark.parametrize(
        "sent",
        [EMBEDS, EMBEDS[None], npy(EMBEDS), npy(np.asfortranarray(EMBEDS)), npy(EMBEDS.astype(np.float16)), base64.b64encode(safetensors.numpy.save({"x": EMBEDS})).decode()],
        ids=range(6),
    )  # fmt: skip
    def test_every_encoding(self, front, sent):
        prompt = front.prepare({"prompt_embeds": sent, "cache_salt": "s"})
        assert (prompt.embeds.tolist(), prompt.length, prompt.cache_salt) == (EMBEDS.tolist(), 3, "s")

    def test_they_are_rendered_and_truncated(self, front):
        request = {"prompt_embeds": npy(EMBEDS), "truncate_prompt_tokens": 2, "truncation_side": "left"}
        rendered = front.generate_request(*front.completion(request))
        assert np.load(io.BytesIO(base64.b64decode(rendered.prompt_embeds))).tolist() == EMBEDS[1:].tolist()

    @pytest.mark.parametrize(
        ("sent", "reason"),
        [
            (EMBEDS[:, :7], "hidden size is 7"),
            (EMBEDS[0], "shape"),
            (np.stack([EMBEDS, EMBEDS]), "shape"),
            (EMBEDS.astype(int), "floats"),
            (EMBEDS + np.inf, "infinity"),
            (npy(EMBEDS)[:-8], "base64"),
            (npy(EMBEDS.astype(object)), "base64"),
            (base64.b64encode(pickle.dumps(EMBEDS)).decode(), "base64"),
        ],
        ids=range(8),
    )
    def test_refusals(self, front, sent, reason):
        assert reason in str(refusal(front, {"prompt_embeds": sent}))


class TestEncoderDecoder:
    @pytest.fixture(scope="class")
    @classmethod
    def front(cls, tmp_path_factory):
        config = {"is_encoder_decoder": True, "decoder_start_token_id": 2}
        return Frontend.load(write_model(tmp_path_factory.mktemp("pair"), config=config), enable_prompt_embeds=True)

    @pytest.mark.parametrize(
        ("decoder", "ids"), [(None, [2]), ([9], [2, 9]), ([2, 9], [2, 9]), ("fox", [2, *oracle_ids("fox")])]
    )
    def test_the_decoder_starts_once(self, front, decoder, ids):
        prompt = front.prepare({"encoder_prompt": TEXT, "decoder_prompt": decoder, "cache_salt": "s"})
        assert (prompt.encoder.token_ids.tolist(), prompt.token_ids.tolist()) == (oracle().encode(TEXT).ids, ids)
        assert prompt.cache_salt == "s"

    def test_one_prompt_goes_to_the_encoder(self, front):
        rendered = front.generate_request(front.prepare([9, 10]))
        assert (list(rendered.token_ids), list(rendered.decoder_token_ids)) == ([9, 10], [2])
        assert front.chat({"messages": [user("hi")]}).token_ids.tolist() == [2]

    def test_bos_stands_in_for_a_start_token(self, tmp_path):
        assert Frontend.load(write_model(tmp_path, config={"is_encoder_decoder": True})).decoder_start_token_id == 1

    def test_refusals(self, front):
        assert "encoder-decoder" in str(refusal(front, {"prompt_embeds": EMBEDS}))
        assert "encoder-decoder" in str(
            refusal(front, {"encoder_prompt": "a", "decoder_prompt": {"prompt_embeds": EMBEDS}})
        )
        decoder = {"prompt": "a", "multi_modal_data": {"image": b"a"}}
        assert refusal(front, {"encoder_prompt": "a", "decoder_prompt": decoder}).param == "prompt.decoder_prompt"
