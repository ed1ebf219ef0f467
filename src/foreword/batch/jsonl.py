"""JSON Lines, in and out. Lines stay bytes, so that one broken line spoils no other."""

import gzip
import json
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Mapping
from io import BufferedReader
from pathlib import Path

import msgspec
import orjson

from foreword.batch.settings import BatchError
from foreword.batch.transform import Tokenized
from foreword.protocol.requests import JsonObject

_GZIP = b"\x1f\x8b"


def read_blocks(file: BufferedReader, path: Path, size: int) -> Iterator[bytes]:
    """Runs of whole lines."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    is_first = True
    try:
        while block := stream.read(size) + stream.readline():
            if is_first:
                _check_start(block, path)
            is_first = False
            yield block
    except (OSError, EOFError, zlib.error) as error:
        raise BatchError(f"Cannot read {path}: {error}.") from None


def _check_start(block: bytes, path: Path) -> None:
    """Say once what would otherwise be said of every line."""
    if block.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise BatchError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    first = trimmed(block.lstrip()[:4096].partition(b"\n")[0])
    if first == b"[" or (first.startswith(b"[") and path.suffix.lower() == ".json"):
        raise BatchError(f"{path} is one JSON array. Put each row on a line of its own: jq -c '.[]' {path}")
    if first == b"{":
        raise BatchError(f"{path} spreads a row over several lines. Put each on one line: jq -c . {path}")


def trimmed(line: bytes) -> bytes:
    return line.removeprefix(BOM_UTF8).strip()  # files that were joined have a BOM in the middle


def parse_line(line: bytes) -> JsonObject | str:
    """The row, or the reason why the line is none."""
    try:
        try:
            row = msgspec.json.decode(line)
        except msgspec.DecodeError:
            row = json.loads(line.decode())  # takes the NaN that Python writes, and says where a fault is
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeDecodeError:
        return "The line is not UTF-8 text. Save the file as UTF-8."
    except UnicodeEncodeError:
        return "The line holds half of a surrogate pair. Write valid Unicode."
    except json.JSONDecodeError as error:
        return f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except (RecursionError, ValueError):
        return "The line is nested too deeply, or holds a number with thousands of digits."
    return row if type(row) is dict else 'A row must be a JSON object, such as {"messages": [...]}.'


def extended(line: bytes, result: Tokenized, added: Mapping[str, str]) -> bytes:
    """The row's own bytes, with the new columns after them."""
    columns = {name: getattr(result, field) for field, name in added.items()}
    return b"%b,%b\n" % (line[:-1], orjson.dumps(columns, option=orjson.OPT_SERIALIZE_NUMPY)[1:])
