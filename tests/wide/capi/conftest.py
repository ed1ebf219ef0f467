import sys
from pathlib import Path

import pytest

from tests.wide.capi.programs import build_library, compile_program


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The folder that `foreword capi` wrote. Here the shim must also compile without a warning."""
    strict = "cc -Wall -Wextra -Wno-missing-field-initializers -Wno-unused-parameter -Werror"
    return build_library(sys.executable, tmp_path_factory.mktemp("library"), CC=strict)


@pytest.fixture(scope="session")
def host(built):
    return compile_program(Path(__file__).with_name("host.c"), built)
