"""Compiled into the library as text, and run before Foreword can be imported. It needs only the standard library."""

import site
import sys
from importlib import import_module
from importlib.util import find_spec


def start(folders: list[str], version: str) -> str:
    """Import what the library calls, and say what went wrong, if anything. `folders` are those of the build."""
    try:
        if not (find_spec("foreword") and find_spec("_cffi_backend")):  # a host's own Python, or a user's site
            for folder in folders:
                site.addsitedir(folder)
        found = import_module("foreword").__version__
        if found != version:
            return f"it was built for Foreword {version}, but {found} is installed"
        import_module("_cffi_backend")
        import_module("foreword.capi.bridge")
    except Exception as error:
        return f"{type(error).__name__} in {sys.executable}: {error}"
    return ""
