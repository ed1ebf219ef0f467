"""The batch command."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from foreword.cli import display, options

if TYPE_CHECKING:
    from foreword.batch import Summary

_BAR_WIDTH = 40
_LOG_SECONDS = 10


@click.command()
@options.model
@click.argument("source", type=Path, metavar="IN")
@click.argument("target", type=Path, metavar="OUT")
@click.option("--column", metavar="NAME", help="The column with the conversation, if it has an unusual name.")
@click.option("--prefix", default="", help="Put this before the names of the added columns.")
@click.option("--mask/--no-mask", default=True, help="Add the assistant mask and its count (default).")
@click.option("--notes", is_flag=True, help="Add a column that says what was rewritten or left out.")
@click.option("--truncate", type=click.IntRange(1), metavar="N", help="Keep the first N tokens of a longer row.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="The number of processes (default: all cores).")
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
@options.loading
def batch(source: Path, target: Path, workers: int | None, overwrite: bool, **settings: Any) -> None:
    """Turn a dataset of conversations into ids, masks and counts.

    IN is JSONL or Parquet, with OpenAI messages, OpenAI batch requests or ShareGPT. OUT ends in .parquet or .jsonl.
    Bad rows go to OUT.errors, each with its line and the reason.
    """
    from foreword.batch import Settings, tokenize_file
    from foreword.batch.workers import use_one_thread

    use_one_thread()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds, so partial files go
    progress = _Progress()
    try:
        summary = tokenize_file(
            Settings(**settings), source, target, workers=workers, overwrite=overwrite, progress=progress
        )
    finally:
        progress.clear()
    counts = f"{summary.rows:,} rows, {summary.tokens:,} tokens"
    counts += f" ({summary.assistant_tokens:,} from the assistant)" if settings["mask"] else ""
    click.echo("\n".join([*_histogram(summary.lengths), display.visible(f"Wrote {target}: {counts}.")]))
    if summary.rejected:
        warning = f"Rejected {summary.rejected:,} of {summary.rows + summary.rejected:,} rows: {summary.errors_path}"
        click.echo(display.visible(warning, fg="yellow"), err=True)


class _Progress:
    """One line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._started = self._logged = time.monotonic()
        self._errors_shown = 0
        self._is_terminal = sys.stderr.isatty()

    def __call__(self, summary: "Summary") -> None:
        self.clear()
        for error in summary.first_errors[self._errors_shown :]:
            click.echo(display.visible(error), err=True)
        self._errors_shown = len(summary.first_errors)
        now = time.monotonic()
        if self._is_terminal or now - self._logged >= _LOG_SECONDS:
            self._logged = now
            share = "" if summary.share is None else f"{summary.share:4.0%}  "
            speed = f"{summary.tokens / (now - self._started):,.0f} tokens/s"
            line = f"{share}{summary.rows:,} rows, {summary.rejected:,} rejected, {speed}"
            click.echo(line, err=True, nl=not self._is_terminal)

    def clear(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    """Buckets end at powers of two, as context lengths do."""
    buckets: Counter[int] = Counter()
    for length, rows in lengths.items():
        buckets[(length - 1).bit_length()] += rows
    yield display.visible(f"{'tokens':>19}  {'rows':>11}", bold=True)
    for power in range(min(buckets), max(buckets) + 1):
        bar = display.visible("#" * -(-_BAR_WIDTH * buckets[power] // max(buckets.values())), fg="cyan")
        yield f"{f'{2**power // 2 + 1:,} - {2**power:,}':>19}  {buckets[power]:>11,}  {bar}"
    mean = sum(length * rows for length, rows in lengths.items()) / lengths.total()
    yield f"Shortest {min(lengths):,}, mean {mean:,.0f}, longest {max(lengths):,}."
