"""A checkpoint's code never runs, nobody is asked whether it may, and what fails names no path to a client."""

import asyncio
import json
from contextlib import suppress

import pytest
import transformers

from foreword import ForewordError, Frontend, LoadError
from foreword.engines import Gateway, open_engine
from tests.hub import stand_in_hub
from tests.models import image_part, noise, user, write_vision_model

pytestmark = pytest.mark.wide

AUTO = "AutoConfig AutoModel AutoModelForCausalLM AutoProcessor AutoImageProcessor AutoFeatureExtractor".split()
AUTO_MAP = {**dict.fromkeys(AUTO, "own.Own"), "AutoTokenizer": ["own.Own", "own.Own"]}
CONSTRAINED = {"messages": [user("hi")], "max_tokens": 2, "structured_outputs": {"choice": ["a"]}}


def amend(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """It has weights, a processor, and code that leaves a file behind. Any question gets a yes."""
    import torch

    folder, canary, questions = write_vision_model(tmp_path / "checkpoint"), tmp_path / "canary", []
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=640, **sizes)).save_pretrained(folder)
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(canary)!r}, 'w').close()\n")
    for name in ("config", "tokenizer_config", "preprocessor_config", "processor_config"):
        amend(folder / f"{name}.json", auto_map=AUTO_MAP)
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with stand_in_hub({}, tmp_path / "cache") as hub:
        hub.failures = {"/": (404, {"X-Error-Code": "RepoNotFound"})}
        yield folder, lambda: {"ran": canary.exists(), "asked": bool(questions), "fetched": bool(hub.paths)}


def assert_contained(use, checkpoint):
    folder, traces = checkpoint
    try:
        use(folder)
    except LoadError:
        pass  # only the operator sees it
    except ForewordError as error:
        assert str(folder.parent) not in str(error)
    assert traces() == {"ran": False, "asked": False, "fetched": False}


def see(folder):
    return Frontend.load(folder).chat({"messages": [user([image_part(noise())])]})


def generate(folder):
    return asyncio.run(Gateway(Frontend.load(folder), open_engine("local", model=folder)).chat(CONSTRAINED))


def test_the_code_would_run_in_transformers(checkpoint):
    folder, traces = checkpoint
    amend(folder / "config.json", model_type="own")
    with suppress(AttributeError):
        transformers.AutoConfig.from_pretrained(folder)
    assert traces() == {"ran": True, "asked": True, "fetched": False}


def test_known_classes_work_without_it(checkpoint):
    folder, traces = checkpoint
    assert see(folder).media[0].length == 4
    assert generate(folder)["usage"]["completion_tokens"] == 2
    assert not any(traces().values())


@pytest.mark.parametrize("use", [see, generate])
@pytest.mark.parametrize(
    "changes",
    [
        {"config": {"model_type": "own", "architectures": ["Own"]}},
        {"config": {"architectures": ["AutoModel"]}},
        {"config": {"model_type": "vit", "architectures": None}, "tokenizer_config": {"tokenizer_class": "Own"}},
        {"tokenizer_config": {"tokenizer_class": "Own", "trust_remote_code": True}},
        {"tokenizer_config": {"added_tokens_decoder": 5}},
        {"processor_config": {"processor_class": "Own"}},
        {"processor_config": {"processor_class": "AutoProcessor"}},
        {"preprocessor_config": {"image_processor_type": "Own"}},
        {"config": {"attn_implementation": "kernels-community/own"}},
        {"config": {"architectures": ["pipeline"]}},
    ],
    ids=str,
)
def test_no_config_makes_it_run(checkpoint, use, changes):
    for name, values in changes.items():
        amend(checkpoint[0] / f"{name}.json", **values)
    assert_contained(use, checkpoint)


@pytest.mark.parametrize("file", ["processor_config.json", "audio_tokenizer_config.json"])
def test_nor_does_a_model_that_a_processor_names(checkpoint, file):
    folder = checkpoint[0]
    part = {"audio_tokenizer_class": "AutoModel", "audio_tokenizer_name_or_path": str(folder)}
    amend(folder / "config.json", model_type="own")
    if (folder / file).exists():
        amend(folder / file, audio_tokenizer=part)
    else:
        (folder / file).write_text(json.dumps(part))
    assert_contained(see, checkpoint)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_broken_weights_say_so(checkpoint, content):
    (checkpoint[0] / "model.safetensors").write_bytes(content)
    with pytest.raises(LoadError, match="cannot load the weights"):
        generate(checkpoint[0])
