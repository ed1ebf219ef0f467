"""Whole runs of batch: loaded by `datasets`, interrupted, measured, and on a local Ray cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from foreword.batch import Settings, files, read_lines, tokenize_dataset, tokenize_file
from tests.models import WEATHER, assistant, user
from tests.test_batch import ADDED, AGENT, CHAT, expected, lines, read
from tests.wide.corpus import CORPUS, IS_SET, conversations

pytestmark = pytest.mark.wide


def start(*arguments):
    command = [sys.executable, "-m", "foreword", "batch", *map(str, arguments), "--workers", "2"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)


@pytest.mark.parametrize(("loader", "name"), [("json", "out.jsonl"), ("parquet", "out.parquet")])
def test_datasets_loads_the_output(folder, tmp_path, monkeypatch, loader, name):
    from datasets import Dataset

    monkeypatch.setattr(files, "CHUNK_BYTES", 100)
    rows = [
        {"id": 1, "score": 1, "meta": {"a": 1}, "messages": CHAT},
        {"id": 2, "score": 0.5, "meta": {"b": [2]}, "messages": AGENT, "tools": [WEATHER]},
    ]
    (tmp_path / "in.jsonl").write_bytes(lines(rows[0], {"messages": "bad"}, rows[1]))
    tokenize_file(Settings(str(folder)), tmp_path / "in.jsonl", tmp_path / name, workers=1)
    loaded = getattr(Dataset, f"from_{loader}")(str(tmp_path / name), cache_dir=tmp_path / "cache")
    assert list(loaded) == [{"tools": None} | row | expected(row["messages"], row.get("tools")) for row in rows]


def test_parquet_from_datasets_goes_back_with_its_features(folder, tmp_path):
    from datasets import ClassLabel, Dataset

    rows = [{"messages": CHAT, "label": 0}, {"messages": AGENT, "label": 1}]
    label = ClassLabel(names=["chat", "agent"])
    Dataset.from_list(rows, on_mixed_types="use_json").cast_column("label", label).to_parquet(tmp_path / "in.parquet")
    tokenize_file(Settings(str(folder)), tmp_path / "in.parquet", tmp_path / "out.parquet")
    loaded = Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path / "cache")
    assert list(loaded) == [row | expected(row["messages"]) for row in rows]
    assert loaded.features["label"] == label


@pytest.mark.skipif(not IS_SET, reason="FOREWORD_TEST_DATA is not set")
def test_real_conversations_get_the_ids_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    rows = conversations()[:30]
    (tmp_path / "in.jsonl").write_bytes(lines(*rows))
    tokenize_file(Settings(str(CORPUS / "models/qwen2.5")), tmp_path / "in.jsonl", tmp_path / "out.parquet", workers=2)
    reference = AutoTokenizer.from_pretrained(CORPUS / "models/qwen2.5")
    for row, found in zip(rows, read(tmp_path / "out.parquet"), strict=True):
        assert found["messages"] == row["messages"]
        for call in (call for message in row["messages"] for call in message.get("tool_calls") or ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        prompted = row["messages"][-1]["role"] != "assistant"
        ids = reference.apply_chat_template(row["messages"], row["tools"], add_generation_prompt=prompted)["input_ids"]
        assert found["input_ids"] == ids
        learnt = reference.decode([id for id, masked in zip(ids, found["assistant_masks"], strict=True) if masked])
        assert learnt.count("<|im_end|>") == sum(message["role"] == "assistant" for message in row["messages"])


def write_rows(path, megabytes):
    """Most of the bytes are in a column that is only passed on, which makes a large file quick."""
    with path.open("wb") as file:
        file.writelines(lines({"messages": CHAT, "more": os.urandom(25_000).hex()}) for _ in range(20 * megabytes))
    return path


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_the_workers_of_the_command_give_the_reference(folder, tmp_path, name):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = read(write_rows(tmp_path / "in.jsonl", 5))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    with start(folder, tmp_path / name, tmp_path / "out.parquet") as process:
        assert process.wait(60) == 0, process.stderr.read()
    assert read(tmp_path / "out.parquet") == [row | expected(CHAT) for row in rows]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda it: it.name)
def test_an_interrupted_run_leaves_no_output_and_no_process(folder, tmp_path, how):
    os.mkfifo(tmp_path / "in")  # held open, so the run cannot end before the signal
    data = write_rows(tmp_path / "rows", 10).read_bytes()
    with start(folder, tmp_path / "in", tmp_path / "out.jsonl") as process, (tmp_path / "in").open("wb") as pipe:
        pipe.write(data)
        pipe.flush()
        assert any(path.stat().st_size for path in tmp_path.glob(".*.partial/output"))
        children = psutil.Process(process.pid).children()
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)  # Ctrl-C reaches the workers too
        pipe.close()
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert len(children) >= 2
    for child in psutil.wait_procs(children, timeout=3)[1]:
        assert child.status() == psutil.STATUS_ZOMBIE
    left = {path.name for path in tmp_path.iterdir()} - {"in", "rows"}
    assert {name.rpartition(".")[2] for name in left} == ({"partial"} if how == signal.SIGKILL else set())


def test_memory_does_not_grow_with_the_input(folder, tmp_path):
    def peak(source, target):
        most = 0
        with start(folder, source, target) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    most = max(most, sum(it.memory_info().rss for it in [parent, *parent.children()]))
                time.sleep(0.05)
            assert process.returncode == 0, process.stderr.read()
        return most

    small = peak(write_rows(tmp_path / "small", 40), tmp_path / "small.parquet")
    assert peak(write_rows(tmp_path / "large", 250), tmp_path / "large.parquet") < small + (100 << 20)


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
        import ray

        ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20, log_to_driver=False)
        yield ray
        ray.shutdown()


def test_ray_gives_the_same_rows(ray, folder, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"id": at, "messages": [*(CHAT, AGENT)[at % 2], user("?"), assistant(str(at))]} for at in range(200)]
    rows[77]["messages"] = [{"role": "robot"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet", row_group_size=25)
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + lines(*rows).replace(b"\n", b"\r\n\r\n"))
    settings = Settings(str(folder))
    tokenize_file(settings, tmp_path / "in.parquet", tmp_path / "out.parquet")
    local, [error] = read(tmp_path / "out.parquet"), read(tmp_path / "out.parquet.errors")
    options = {"batch_size": 16, "compute": ray.data.ActorPoolStrategy(size=2)}

    source = ray.data.from_arrow(pq.read_table(tmp_path / "in.parquet"), override_num_blocks=8)
    found = tokenize_dataset(settings, source, **options).take_all()
    assert [row.pop("error") for row in found] == [None] * 77 + [error["error"]] + [None] * 122
    assert found.pop(77)["input_ids"] is None
    assert found == local

    source = read_lines(str(tmp_path / "in.jsonl"))
    found = tokenize_dataset(settings, source, json_column="line").take_all()
    assert found.pop(77)["error"] == error["error"]
    assert [[row[name] for name in ADDED] for row in found] == [[row[name] for name in ADDED] for row in local]
