"""Refuses what would take gigabytes to encode or decode. A failed allocation in either library ends the process."""

import re
from itertools import islice

from foreword.errors import RequestError

MAX_RUN_CHARACTERS = 2 << 20
MAX_SLOW_CHARACTERS = 8 << 20
MAX_SPELLED_TOKENS = 2 << 20
_WINDOW = 4096
_ONE_KIND = re.compile(r"[^\W\d]++|\s++|(?:[^\w\s]++|_++)++")


def check_runs(text: str) -> None:
    """A run of letters, spaces or signs is one word to the model, and takes about 80 bytes for each of its own."""
    if len(text) > MAX_RUN_CHARACTERS:
        in_runs = filter(None, (_ONE_KIND.fullmatch(text, at, at + _WINDOW) for at in range(0, len(text), _WINDOW)))
        if any(islice(in_runs, MAX_RUN_CHARACTERS // _WINDOW, None)):
            raise RequestError(
                f"The text has more than {MAX_RUN_CHARACTERS:,} characters in very long runs of letters, spaces or "
                "signs. Send it in parts.",
                code="body_too_large",
            )


def check_for_slow_encoder(text: str) -> None:
    """`tokenizers` takes over 100 bytes for each character of any text."""
    if len(text) > MAX_SLOW_CHARACTERS:
        raise RequestError(
            f"The text has more than {MAX_SLOW_CHARACTERS:,} characters, too many to encode at once. Send it in parts.",
            code="body_too_large",
        )


def check_for_spelling(count: int) -> None:
    """Each token becomes a string of its own, which may be 128 characters long."""
    if count > MAX_SPELLED_TOKENS:
        raise RequestError(
            f"More than {MAX_SPELLED_TOKENS:,} tokens are too many to spell out at once. Send them in parts.",
            code="body_too_large",
        )
