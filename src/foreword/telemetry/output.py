"""Standard error for a server, which has to go on when nobody reads its log."""

import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_WAITING_BYTES = 8 << 20
_BATCH_BYTES = 4096
_GATHER_SECONDS = 0.02
_PATIENCE_SECONDS = 1


class Output:
    """A stream for `logging`. A thread does the writing, and the lines that it has no room for are dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None
        self._waits = True
        self.dropped = 0

    def write(self, text: str) -> None:
        line = text.encode(errors="backslashreplace")
        with self._changed:
            if self._waiting_bytes >= MAX_WAITING_BYTES:
                self.dropped += 1
                return
            if not self._waiting_bytes:
                self._changed.notify_all()
            self._lines.append(line)
            self._waiting_bytes += len(line)
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_forever, name="foreword-log", daemon=True)
                self._writer.start()

    def flush(self) -> None:
        """Waits, since the process may be about to end; but no more once that has been in vain."""
        if self._waits:
            with self._changed:
                self._waits = self._changed.wait_for(lambda: not self._waiting_bytes, _PATIENCE_SECONDS)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        self._waits = False
        try:
            yield
        finally:
            self._waits = True
            self.flush()

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            if not self._waits:
                time.sleep(_GATHER_SECONDS)  # waking for each line would cost more than the line
            while self._lines:
                self._write_some()

    def _write_some(self) -> None:
        lines = [self._lines.popleft()]
        size = len(lines[0])
        while self._lines and size + len(self._lines[0]) <= _BATCH_BYTES:
            lines.append(self._lines.popleft())
            size += len(lines[-1])
        rest = memoryview(b"".join(lines))
        with suppress(OSError), _alone_on(self._descriptor):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
        with self._changed:
            self.dropped += len(lines) if rest else 0
            self._waiting_bytes -= size
            self._changed.notify_all()


@contextmanager
def _alone_on(descriptor: int) -> Iterator[None]:
    """A full pipe takes a long line in parts, between which another worker could write."""
    is_locked = False
    if hasattr(os, "lockf") and not stat.S_ISREG(os.fstat(descriptor).st_mode):
        with suppress(OSError):  # not every system locks a pipe
            os.lockf(descriptor, os.F_LOCK, 0)
            is_locked = True
    try:
        yield
    finally:
        if is_locked:
            os.lockf(descriptor, os.F_ULOCK, 0)


STDERR = Output(2)
