"""Connects the operations to the compiled library. Only here do errors become its statuses."""

from collections.abc import Callable
from typing import Any

from foreword.capi.calls import NAMES, Call, Operations
from foreword.capi.handles import HandleError
from foreword.errors import ForewordError, LoadError, RequestError

INVALID_ARGUMENT, TOKENIZER_ERROR, PARSING_ERROR, MEMORY_ERROR, UNKNOWN_ERROR = 1, 2, 3, 4, 99
_TAKE_IDS = ("decode", "feed_reply")


def connect(ffi: Any, lib: Any) -> None:
    operations = Operations(ffi, lib)
    for name in NAMES:
        # Without `onerror`, cffi prints an error that strikes while another is being reported.
        ffi.def_extern(f"python_{name}", onerror=lambda *_: None)(_guarded(getattr(operations, name), lib))


def _guarded(operation: Callable[[Call], None], lib: Any) -> Callable[[Call], None]:
    def run(call: Call) -> None:
        try:
            operation(call)
        except BaseException as error:  # a Rust panic is not an Exception
            call.was_interrupted = isinstance(error, KeyboardInterrupt)
            status, message = describe(error, operation.__name__)
            lib.fail(call, status, message.replace("\0", r"\x00").encode(errors="backslashreplace"))

    return run


def describe(error: BaseException, operation: str) -> tuple[int, str]:
    match error:
        case HandleError():
            return INVALID_ARGUMENT, str(error)
        case LoadError():
            return TOKENIZER_ERROR, str(error)
        case RequestError() if operation in _TAKE_IDS:
            return TOKENIZER_ERROR, str(error)
        case ForewordError():
            return PARSING_ERROR, str(error)
        case RecursionError():
            return PARSING_ERROR, "The input is nested too deeply."
        case MemoryError():
            return MEMORY_ERROR, "There is not enough memory for this call."
    return UNKNOWN_ERROR, f"Unexpected {type(error).__name__} in {operation}."  # its message might quote a prompt
