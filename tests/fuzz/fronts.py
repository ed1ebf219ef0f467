"""Small models, each written and loaded once in a process."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from foreword import Frontend
from tests.formats import load_format
from tests.models import write_model

_root = cache(lambda: TemporaryDirectory(prefix="foreword-fuzz-"))


def new_folder():
    return Path(mkdtemp(dir=_root().name))


@cache
def chatting(template, kind="byte_level"):
    return Frontend.load(write_model(new_folder(), kind, template))


@cache
def speaking(name):
    return load_format(name, new_folder())
