import gc
import signal
from datetime import datetime
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from transformers.utils import chat_template_utils

from foreword import Frontend
from foreword.template import sandbox
from tests.formats import load_format
from tests.models import TOOLS_TEMPLATE, write_model, write_vision_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and so would the programs that the tests start and interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _short_collections():
    """Going over all that the tests import would hold up their clients and engines for up to a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _stopped_clock():
    """Some templates print the time, which would move on between two renders that a test compares."""
    now = datetime.now()
    with pytest.MonkeyPatch.context() as patch:
        for module in (sandbox, chat_template_utils):
            patch.setattr(module, "datetime", SimpleNamespace(now=lambda: now))
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Loads a small model with the given template, kind of tokenizer and options."""
    folders = cache(lambda kind: write_model(tmp_path_factory.mktemp(kind), kind))

    @cache
    def load(template=TOOLS_TEMPLATE, kind="byte_level", **options):
        return Frontend.load(folders(kind), chat_template=template, **options)

    return load


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def seeing(vision_folder):
    return Frontend.load(vision_folder)


@pytest.fixture(scope="session")
def front(load):
    return load()


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    """Loads a small model that writes calls in the named format."""
    return cache(lambda name, **options: load_format(name, tmp_path_factory.mktemp("format"), **options))
