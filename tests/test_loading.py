"""Checkpoints as they are found, and as they break."""

import json

import pytest

from foreword import Frontend, LoadError, RequestError
from tests.models import NAMED, PLAIN_TEMPLATE, WEATHER, oracle, user, write_model

HI = {"messages": [user("hi")]}


def saying(word):
    return word + "{{ tools | tojson if tools }}\n{% for m in messages %}\n{{ m.content }}{% endfor %}"


def first_word(front, **fields):
    return front.chat(HI | fields).text.split()[0].partition("[")[0]


def test_where_templates_are_found_and_which_wins(tmp_path):
    write_model(tmp_path, template=saying("config"))
    assert first_word(Frontend.load(tmp_path)) == "config"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": saying("json")}))
    assert first_word(Frontend.load(tmp_path)) == "json"
    (tmp_path / "chat_template.jinja").write_text(saying("file"))
    assert first_word(Frontend.load(str(tmp_path))) == "file"
    (tmp_path / "mine.txt").write_text(saying("mine"))
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": saying("mine")}))
    for given in (saying("mine"), tmp_path / "mine.txt", str(tmp_path / "mine.txt"), tmp_path / "mine.json"):
        assert first_word(Frontend.load(tmp_path, chat_template=given)) == "mine"


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, in_files):
    names = ["default", "tool_use", "rag"]
    write_model(tmp_path, template=None if in_files else [{"name": name, "template": saying(name)} for name in names])
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "chat_template.jinja").write_text(saying("default"))
        for name in names[1:]:
            (tmp_path / "additional_chat_templates" / f"{name}.jinja").write_text(saying(name))
    front = Frontend.load(tmp_path)
    assert [first_word(front), first_word(front, tools=[WEATHER]), first_word(front, chat_template="rag")] == names
    assert first_word(Frontend.load(tmp_path, chat_template="rag")) == "rag"


def test_files_as_windows_saves_them(tmp_path):
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(saying("a") + "\n")
    clean = Frontend.load(tmp_path).chat(HI).token_ids.tolist()
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Frontend.load(tmp_path).chat(HI).token_ids.tolist() == clean


def test_without_a_template_only_chat_is_refused(tmp_path):
    front = Frontend.load(write_model(tmp_path, template=None))
    assert front.encode("hi").tolist() == oracle().encode("hi").ids
    assert front.info()["template"] is None
    with pytest.raises(RequestError, match="--chat-template"):
        front.chat(HI)


def test_facts(tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 7, "eos_token_id": [2, -1, 4], "do_sample": True}
    config = {
        "eos_token": {"content": "<|end|>"},
        "extra_special_tokens": {"image_token": "<|image|>"},
        "pad_token": None,
    }
    front = Frontend.load(write_model(tmp_path, generation_config=generation, tokenizer_config=config))
    assert front.sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 7}
    assert front.eos_token_ids == (4, 2)
    assert front.special_tokens["image_token"] == "<|image|>"
    assert front.special_token_ids == {
        name: oracle().token_to_id(token) for name, token in front.special_tokens.items()
    }
    assert front.vocab_size == oracle().get_vocab_size()


@pytest.mark.parametrize(
    ("config", "of_tokenizer", "expected"),
    [
        ({"max_position_embeddings": 4096}, 2048, 4096),
        ({"text_config": {"max_position_embeddings": 99}}, 1e30, 99),
        ({"n_positions": 1024, "top_k": [1, 2], "eos_token": 2}, None, 1024),
        ({"max_position_embeddings": 100, "rope_scaling": {"type": "linear", "factor": 2.5}}, None, 250),
        ({"max_position_embeddings": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, None, 100),
        ({"max_position_embeddings": 514, "type_vocab_size": 1}, 512, 512),
        ({}, 777, 777),
        ({}, 1e30, None),
    ],
)
def test_context_length(tmp_path, config, of_tokenizer, expected):
    write_model(tmp_path, config=config, tokenizer_config={"model_max_length": of_tokenizer})
    assert Frontend.load(tmp_path).max_model_len == expected


def test_default_kwargs_yield_to_the_request(folder):
    front = Frontend.load(folder, chat_template=saying("{{ tone }}"), default_chat_template_kwargs={"tone": "dry"})
    assert (first_word(front), first_word(front, chat_template_kwargs={"tone": "warm"})) == ("dry", "warm")


def test_adapters_use_what_they_have(front, tmp_path):
    assert front.with_adapter(tmp_path) is front
    (tmp_path / "chat_template.jinja").write_text(saying("adapted"))
    assert first_word(front.with_adapter(tmp_path)) == "adapted"
    write_model(tmp_path, "unigram", tokenizer_config=NAMED)
    assert front.with_adapter(tmp_path).encode("hi there").tolist() == oracle("unigram").encode("hi there").ids


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", b'{"model": {"vocab"', "damaged or incomplete"),
        ("tokenizer.json", b'{"model": {"type": "Other"}}', "cannot be read"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", b"", "tokenizer.json is empty"),
        ("chat_template.jinja", b"\r\n", "chat_template.jinja is empty"),
        ("config.json", b'{"text_config": {"n_positions": "9"}}', "text_config.n_positions must be a number"),
        ("config.json", b'{"eos_token_id": 4294967296}', "eos_token_id must be a token id"),
        ("generation_config.json", b'{"eos_token_id": ["<s>"]}', "In generation_config.json, eos_token_id"),
        ("generation_config.json", b'{"temperature": NaN}', "temperature must be a number"),
        ("generation_config.json", b'{"forced_decoder_ids": 5}', "pairs"),
        ("special_tokens_map.json", b'{"bos_token": 1}', "bos_token must be a string"),
        ("tokenizer_config.json", rb'{"eos_token": "\ud800"}', "surrogates"),
        ("config.json", b"{oops", "config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": 5}', "must be a string"),
        ("chat_template.jinja", b"\n{% for %}", "line 2"),
        ("chat_template.jinja", b"{% block a %}{% endblock %}", "not supported"),
        ("chat_template.jinja", PLAIN_TEMPLATE.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_broken_checkpoint_says_why(tmp_path, name, content, reason):
    path = write_model(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(LoadError, match=reason):
        Frontend.load(tmp_path)


def test_a_folder_near_the_right_one_says_why(tmp_path):
    snapshot = write_model(tmp_path / "snapshots" / "abc")
    with pytest.raises(LoadError, match="subfolder snapshots/abc has one"):
        Frontend.load(tmp_path)
    (snapshot / "tokenizer.json").unlink()
    (snapshot / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match="is an adapter"):
        Frontend.load(snapshot)
    (snapshot / "tokenizer.json").symlink_to("../../blobs/gone")
    with pytest.raises(LoadError, match="link to a file that is missing"):
        Frontend.load(snapshot)


def test_wrong_arguments_say_why(folder):
    for model, options, reason in [
        (folder / "nope", {}, "no folder"),
        ("~no such user/model", {}, "no folder"),
        (folder / "tokenizer.json", {}, "is a file"),
        (folder, {"chat_template": "typo.jinja"}, "not a file"),
        (folder, {"chat_template_content_format": "list"}, "'openai'"),
        (folder, {"max_model_len": 0}, "positive"),
    ]:
        with pytest.raises(LoadError, match=reason):
            Frontend.load(model, **options)


def test_tokenizer_info_holds_no_path_at_any_depth(tmp_path):
    tokenizer = json.loads(oracle().to_str())
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][-1] | {"id": oracle().get_vocab_size(), "content": "/think"}
    )
    saved = {"name_or_path": "mine", "from": ["/home/me/a", "C:\\Users\\me", "~/a", {"b": "/srv/b", "c": 1}, "a/b"]}
    config = {"init_kwargs": saved, "additional_special_tokens": ["/think"], "closer": "/>"}
    info = Frontend.load(write_model(tmp_path, tokenizer=tokenizer, tokenizer_config=config)).tokenizer_info()
    assert {key: info[key] for key in config} == config | {"init_kwargs": {"from": [{"c": 1}, "a/b"]}}
