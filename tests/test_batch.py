"""Datasets to ids and masks. The reference is transformers, on the same template with generation tags."""

import datetime
import gzip
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foreword.batch import BatchError, Settings, files, tokenize_file
from foreword.batch.parquet import ParquetSink
from foreword.batch.tables import table_of
from tests.models import (
    TOOLS_TEMPLATE,
    WEATHER,
    _transformers,
    assistant,
    call,
    image_part,
    noise,
    oracle_ids,
    result,
    system,
    text_parts,
    user,
)

TAGGED = TOOLS_TEMPLATE.replace(
    "{{- '<|turn|>assistant\\n' }}\n        {%- if", "{{- '<|turn|>assistant\\n' }}{% generation %}{%- if"
).replace("{{- '<|end|>\\n' }}\n    {%- elif", "{{- '<|end|>' }}{% endgeneration %}{{- '\\n' }}{%- elif")
CHAT = [system("Be brief."), user("hé\u2028there"), assistant("Hello."), user("More"), assistant("No.")]
AGENT = [user("Rain?"), assistant("", tool_calls=[call({"city": "Oslo"})]), result("Yes"), assistant("It rains.")]
ADDED = ["input_ids", "num_tokens", "assistant_masks", "num_assistant_tokens"]


def expected(messages, tools=None, template=TAGGED, **options):
    found = _transformers().apply_chat_template(
        messages, tools, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **options
    )
    ids, mask = found["input_ids"], found["assistant_masks"]
    return dict(zip(ADDED, [ids, len(ids), mask, sum(mask)], strict=True))


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def read(path):
    if path.suffix != ".parquet":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    table = pq.read_table(path)
    texts = {field.name for field in table.schema if field.type == pa.json_()}
    return [
        {key: it and json.loads(it) if key in texts else it for key, it in row.items()} for row in table.to_pylist()
    ]


@pytest.fixture
def convert(folder, tmp_path):
    """Runs bytes or a table through, and gives the rows written."""

    def convert(data, to="out.jsonl", name="in", workers=1, **options):
        if isinstance(data, bytes):
            (tmp_path / name).write_bytes(data)
        else:
            pq.write_table(data, tmp_path / name)
        tokenize_file(Settings(str(folder), **options), tmp_path / name, tmp_path / to, workers=workers, overwrite=True)
        return read(tmp_path / to)

    return convert


@pytest.mark.parametrize("to", ["out.jsonl", "out.parquet"])
def test_rows_keep_their_columns_and_gain_the_reference(convert, to):
    rows = [{"seed": "a", "messages": CHAT, "tools": None}, {"seed": "b", "messages": AGENT, "tools": [WEATHER]}]
    assert convert(lines(*rows), to) == [row | expected(row["messages"], row["tools"]) for row in rows]


def test_a_row_that_ends_with_the_user_gets_the_generation_prompt(convert):
    body = {"model": "m", "messages": CHAT[:4], "max_tokens": 5}
    request = {"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    reference = expected(CHAT[:4], add_generation_prompt=True)
    rows = [request, {"messages": CHAT[:4]}]
    assert convert(lines(*rows)) == [row | reference for row in rows]


def test_sharegpt(convert):
    turns = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "Yes"},
        {"from": "gpt", "value": "It rains."},
    ]
    row = {"conversations": turns, "system": "Be brief.", "tools": json.dumps([WEATHER["function"]])}
    assert convert(lines(row)) == [row | expected([system("Be brief."), *AGENT], [WEATHER])]
    padded = {"messages": [turn | {"role": None, "content": None} for turn in (turns[0], turns[-1])]}
    assert convert(lines(padded)) == [padded | expected([AGENT[0], AGENT[-1]])]


def test_a_reply_with_no_weight_is_not_learnt(convert):
    messages = [*CHAT[:2], assistant("Hello.", weight=0), CHAT[3], assistant("No.", weight=1)]
    mask, skipped = expected(CHAT)["assistant_masks"], expected(CHAT[:3])["num_tokens"]
    assert convert(lines({"messages": messages}))[0]["assistant_masks"] == [0] * skipped + mask[skipped:]
    messages[-1] = assistant("")
    mask = expected(messages)["assistant_masks"]
    assert convert(lines({"messages": messages}))[0]["assistant_masks"] == [0] * skipped + mask[skipped:]


def test_options(convert):
    row = {"chat": [{"role": "developer", "content": "Be brief."}, *CHAT[1:]], "input_ids": "mine"}
    [found] = convert(lines(row), column="chat", prefix="x_", mask=False, notes=True, truncate=7)
    assert found.pop("x_notes").startswith("chat[0].role")
    assert found == row | {"x_input_ids": expected(CHAT)["input_ids"][:7], "x_num_tokens": 7}
    [found] = convert(lines({"messages": CHAT}), truncate=(cut := expected(CHAT[:3])["num_tokens"] - 2))
    assert found["assistant_masks"] == expected(CHAT)["assistant_masks"][:cut]


def test_files_as_people_save_them(convert):
    clean = lines({"messages": CHAT}, {"messages": AGENT})
    reference = convert(clean)
    assert convert(b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b" \r\n\r\n").rstrip()) == reference
    assert convert(gzip.compress(clean)) == reference
    assert (
        convert(clean.replace(b'{"messages', b'{"score": NaN, "messages'))[1]["input_ids"] == reference[1]["input_ids"]
    )


@pytest.mark.parametrize("to", ["out.jsonl", "out.parquet"])
def test_parquet_padding_does_not_reach_the_prompt(convert, tmp_path, to):
    other = [user("When?"), assistant("", tool_calls=[call({"day": 3})])]
    chats = [AGENT, [{"role": "robot"}], other]
    table = pa.table({"messages": chats, "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)]})
    assert table["messages"][2][1]["tool_calls"][0]["function"]["arguments"].as_py() == {"city": None, "day": 3}
    found = convert(table, to)
    assert [{name: row[name] for name in ADDED} for row in found] == [expected(AGENT), expected(other)]
    assert [str(row["day"]) for row in found] == ["2020-01-01", "2020-01-03"]
    [error] = read(tmp_path / f"{to}.errors")
    assert (error["row"], json.loads(error["input"])) == (2, {"messages": chats[1], "day": "2020-01-02"})


@pytest.mark.parametrize("to", ["out.jsonl", "out.parquet"])
def test_a_parquet_value_that_cannot_be_read_spoils_only_its_row(convert, tmp_path, to):
    texts = pa.array([b"\xff", json.dumps(CHAT).encode()]).view(pa.string())
    [row] = convert(pa.table({"messages": texts, "id": pa.array(["a", "b"], pa.string_view())}), to)
    assert row == {"messages": json.dumps(CHAT), "id": "b"} | expected(CHAT)
    assert read(tmp_path / f"{to}.errors")[0]["error"].startswith("messages: the value cannot be read")


def test_a_null_in_json_text_is_kept(convert, tmp_path):
    messages = [user("When?"), assistant("", tool_calls=[call({"day": None})])]
    assert convert(pa.table({"messages": [json.dumps(messages)]}))[0]["input_ids"] == expected(messages)["input_ids"]
    convert(lines({"messages": messages}), "once.parquet")
    [twice] = convert((tmp_path / "once.parquet").read_bytes(), prefix="again_")
    assert (twice["messages"], twice["again_input_ids"]) == (messages, expected(messages)["input_ids"])


SCALARS = st.none() | st.booleans() | st.sampled_from([0, 1, -7, 2**53 + 1, 2**70, 0.5, "", "1", "2020-01-01"])
VALUES = st.recursive(SCALARS, lambda it: st.lists(it, max_size=2) | st.dictionaries(st.sampled_from("ab"), it), max_leaves=3)  # fmt: skip


@settings(max_examples=80)
@given(
    st.lists(st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=1, max_size=2), min_size=1, max_size=3)
)
def test_no_mix_of_types_changes_a_value(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("mix") / "out.parquet"
    sink = ParquetSink(path, ["n"])
    for rows in pieces:
        columns, kinds = table_of(rows)
        sink.write(pa.table(columns | {"n": range(len(rows))}), kinds)
    sink.finish()
    rows = [row for rows in pieces for row in rows]
    for row, found in zip(rows, read(path), strict=True):
        assert [found.get(name) for name in "xy"] == [row.get(name) for name in "xy"]


BAD = {
    b'{"messages": [': "not valid JSON",
    b'{"messages": "caf\xe9"}': "not UTF-8",
    b'{"id": "\\ud800", "messages": [{"role": "user", "content": "hi"}]}': "surrogate",
    b"[" * 100_000: "nested too deeply",
    b"7": "must be a JSON object",
    b'{"text": "hi"}': "--column",
    b'{"messages": []}': "messages: it must be an array",
    b'{"messages": [7]}': "messages[0]",
    b'{"messages": [{"role": "user", "content": "hi"}], "input_ids": []}': "--prefix",
    b'{"messages": [{"role": "user", "content": "hi"}], "tools": "none"}': "tools: it is text",
    b'{"conversations": [{"from": "bob", "value": "hi"}]}': "conversations[0].from",
    b'{"conversations": [{"from": "human", "value": 7}]}': "conversations[0]",
    b'{"system": "Hi", "conversation": [{"role": "robot"}]}': "conversation[0].role",
    b'{"system": "Hi", "messages": [{"role": "system", "content": "Ho"}]}': "system: the conversation begins",
    b'{"url": "/v1/embeddings", "body": {"input": "hi"}}': "url: only",
    b'{"body": {"messages": [{"role": "robot"}]}}': "body.messages[0].role",
    lines({"messages": [user("hi"), assistant("a", weight=0.5)]}).strip(): "messages[1].weight",
    lines({"messages": [user("many words " * 4096)]}).strip(): "context length",
}


@pytest.mark.parametrize(("to", "workers"), [("out.jsonl", 1), ("out.parquet", 2)])
def test_bad_rows_are_reported_and_the_rest_keep_their_order(convert, tmp_path, monkeypatch, to, workers):
    monkeypatch.setattr(files, "CHUNK_BYTES", 200)
    good = [{"id": at if at < 9 else str(at), "messages": [user("hi"), assistant(str(at))]} for at in range(len(BAD))]
    data = b"".join(lines(row) + b"\n" + bad + b"\n" for row, bad in zip(good, BAD, strict=True))
    assert convert(data, to, workers=workers) == [row | expected(row["messages"]) for row in good]
    errors = read(tmp_path / f"{to}.errors")
    assert [error["line"] for error in errors] == list(range(3, 3 * len(BAD) + 1, 3))
    for error, (line, reason) in zip(errors, BAD.items(), strict=True):
        assert reason in error["error"]
        assert error["input"] == line.decode(errors="backslashreplace")
    convert(lines(*good), to)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", to]


@pytest.mark.parametrize(
    ("data", "to", "reason"),
    [
        (b"\n\n", "out.parquet", "has no rows"),
        (b"{}\n", "out.parquet", "Every row was rejected"),
        (json.dumps([{"messages": CHAT}], indent=1).encode(), "out.jsonl", "one JSON array"),
        (json.dumps({"messages": CHAT}, indent=1).encode(), "out.jsonl", "several lines"),
        ("{}".encode("utf-16"), "out.jsonl", "not UTF-8"),
        (b"PAR1 cut off", "out.jsonl", "as Parquet"),
        (pa.table({"num_tokens": [1]}), "out.jsonl", "--prefix"),
        (b"{}", "out.csv", "must end in"),
        (b"{}", "missing/out.jsonl", "Cannot write"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_run_that_cannot_work_says_why_and_writes_nothing(convert, tmp_path, data, to, reason):
    with pytest.raises(BatchError, match=reason):
        convert(data, to)
    assert {path.name for path in tmp_path.iterdir()} <= {"in", f"{to}.errors"}


def test_no_file_is_lost(folder, tmp_path):
    source, link, target = tmp_path / "in.jsonl", tmp_path / "link.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(data := lines({"messages": CHAT}))
    link.symlink_to(source)
    target.write_text("earlier")
    with pytest.raises(BatchError, match="is the input"):
        tokenize_file(Settings(str(folder)), link, source, overwrite=True)
    with pytest.raises(BatchError, match="--overwrite"):
        tokenize_file(Settings(str(folder)), source, target)

    def interrupt(summary):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tokenize_file(Settings(str(folder)), source, target, overwrite=True, progress=interrupt)
    assert (source.read_bytes(), target.read_text(), len(list(tmp_path.iterdir()))) == (data, "earlier", 3)


def test_a_missing_extra_names_itself(convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BatchError, match=r"foreword\[batch\]"):
        convert(lines({"messages": CHAT}), "out.parquet")


def test_rows_with_images(vision_folder, tmp_path):
    sources = noise(), b"not an image", noise(seed=1)
    rows = [{"messages": [user([image_part(it), *text_parts("What?")]), assistant("Noise")]} for it in sources]
    (tmp_path / "in").write_bytes(lines(*rows))
    summary = tokenize_file(Settings(str(vision_folder)), tmp_path / "in", tmp_path / "out.parquet")
    asked = oracle_ids("<|turn|>user\n<|see|>" + "<|image|>" * 4 + "<|seen|>What?<|end|>\n<|turn|>assistant\n")
    said = oracle_ids("Noise<|end|>")
    ids, mask = [*asked, *said, *oracle_ids("\n")], [0] * len(asked) + [1] * len(said) + [0]
    added = dict(zip(ADDED, [ids, len(ids), mask, len(said)], strict=True))
    assert read(tmp_path / "out.parquet") == [rows[0] | added, rows[2] | added]
    assert [it.split(": ")[:2] for it in summary.first_errors] == [["line 2", "messages[0].content[0]"]]
