"""What may be shown of a text or an address, once the operator has asked for content."""

import re
from typing import Literal

from foreword.protocol.requests import JsonObject

ContentLevel = Literal["none", "preview", "full"]
PREVIEW_LENGTH = 512
_LOOK_AHEAD = 512  # to recognize a secret that starts just before a cut

_FILE_START = re.compile(r"\[(?:attached )?file:", re.IGNORECASE)
_THROUGH_LAST_FILE_END = re.compile(r".*\[end of file\]", re.IGNORECASE | re.DOTALL)
_SECRET = re.compile(
    r"""
      (?<=;base64,) [\w+/=%-]+ (?:\r?\n[\w+/=]{16,})*
    | (?<![A-Za-z0-9+/]) [A-Za-z0-9+/]{64,}+ (?:\r?\n[A-Za-z0-9+/]++(?=[=\r\n]|$))* =*   # bare base64, perhaps wrapped
    | (?<=://) [^\s/?\#]{1,256} (?=@)                                                     # a URL's user and password
    | \b (?:bearer|authorization:\ (?:basic|token)) \ [\w.~+/=-]{8,}
    | \b (?:sk[_-]|hf_|gh[opsu]_|github_pat_|xox[abp]-|(?-i:AKIA|AIza|eyJ)) [\w.-]{16,}   # well-known forms of key
    | (?:(?:\b|_|api|access|secret|private)key|token|secret|pass(?:word|wd)|pwd|signature|credentials?|\bsig)
      \\?["']? \ {0,32}[=:]\ {0,32}                                                       # perhaps JSON within JSON
      (?: \\?" [^"\n]{4,256} | ' [^'\n]{4,256} | [^\s&"',]{4} ) [^\s&"',]*
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)


def preview(text: str, limit: int | None = PREVIEW_LENGTH) -> JsonObject:
    """The start of a text, without base64 data and credentials."""
    end = len(text) if limit is None else min(limit, len(text))
    shown, position = [], 0
    for secret in _SECRET.finditer(text, 0, end + _LOOK_AHEAD):
        if secret.start() >= end:
            break
        shown += [text[position : secret.start()], "[redacted]"]
        position = secret.end()
    shown.append(text[position:end])
    return {"text": "".join(shown), "truncated": end < len(text), "chars_left_out": len(text) - end}


def marked_document_end(text: str) -> int:
    """Where the last inlined file ends, or 0 without one. A file that is never closed runs to the end."""
    if not _FILE_START.search(text):
        return 0
    closed = _THROUGH_LAST_FILE_END.match(text)
    return closed.end() if closed and not _FILE_START.search(text, closed.end()) else len(text)


def shown_address(address: str) -> str | None:
    """A path or URL without its query, which often signs it. None for inline data."""
    if address[:16].lstrip().lower().startswith("data:"):
        return None
    shown: str = preview(re.split("[?#]", address[: PREVIEW_LENGTH + _LOOK_AHEAD], maxsplit=1)[0])["text"]
    return shown
