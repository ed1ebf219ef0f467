"""The capi command."""

from pathlib import Path

import click


@click.command()
@click.option("--out", type=Path, required=True, metavar="DIR", help="The folder to write into.")
def capi(out: Path) -> None:
    """Build the C library, with its header and pkg-config file.

    The library runs on the Python environment that builds it, so keep that in place.
    """
    from foreword.capi.build import build

    for path in build(out):
        click.echo(path)
