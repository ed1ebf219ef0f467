"""Compiles libforeword for the Python environment that runs this."""

import contextlib
import io
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from foreword import __version__
from foreword.capi.calls import NAMES
from foreword.errors import ForewordError

_HERE = Path(__file__).parent
_SHIM = _HERE / "shim"
_MODULE = "_foreword_bridge"


class BuildError(ForewordError):
    """The library cannot be built."""


def build(out: Path) -> list[Path]:
    """Write the library, its header and its pkg-config file into `out`, and give their paths."""
    if sys.platform != "linux":
        raise BuildError("The C library builds on Linux only. Elsewhere, use `foreword serve`.")
    out = out.resolve()
    sources, compiler, python_flags = _generated_sources(), _compiler(), _python_flags()
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Files are moved into place, as overwriting a library would crash the programs that are running it.
        with tempfile.TemporaryDirectory(dir=out) as temporary:
            work = Path(temporary)
            for name, text in sources.items():
                (work / name).write_text(text, "utf-8")
            _compile(compiler, python_flags, work)
            shutil.copyfile(_SHIM / "foreword.h", work / "foreword.h")
            (work / "foreword.pc").write_bytes(os.fsencode(_pkg_config(out)))
            return [(work / name).replace(out / name) for name in ("libforeword.so", "foreword.h", "foreword.pc")]
    except OSError as error:
        raise BuildError(f"Cannot build in {out}: {error.strerror}. Give --out a folder that you can write.") from None


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(command[0]):
        raise BuildError(f"There is no C compiler {command[0]!r}. Install gcc or clang, or name one in CC.")
    return command


def _python_flags() -> list[str]:
    version = sysconfig.get_config_var("LDVERSION")
    package = f"libpython{sysconfig.get_python_version()}-dev on Debian and Ubuntu, python3-devel on Fedora"
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise BuildError(f"Python.h is not in {headers}. Install Python's headers: {package}.")
    # Py_ENABLE_SHARED does not tell: some builds link their interpreter statically and ship the shared library too.
    for folder in (Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib"), Path(sys.base_prefix, "lib")):
        for library in sorted(folder.glob(f"libpython{version}.so*")):
            return [f"-I{headers}", str(library), "-Xlinker", "-rpath", "-Xlinker", str(folder)]
    raise BuildError(
        f"This Python has no shared libpython{version}.so. Install it ({package}), "
        "or use a Python that was configured with --enable-shared."
    )


def _generated_sources() -> dict[str, str]:
    operations = "".join(f"void python_{name}(Call *call);\n" for name in NAMES)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    folders = [*user_site, *site.getsitepackages(), str(_HERE.parents[1])]
    start = f"{(_HERE / 'start.py').read_text('utf-8')}\nproblem = start({folders!a}, {__version__!r})\n"
    environment = f"#define INTERPRETER {_c_string(sys.executable)}\n#define START_CODE {_c_string(start)}\n"
    return {
        "bridge.c": _bridge(operations),
        "operations.h": operations,
        "environment.h": environment,
        "exports.map": "{ global: foreword_*; local: *; };\n",
    }


def _bridge(operations: str) -> str:
    try:
        from cffi import FFI  # type: ignore[import-untyped]
    except ImportError:
        raise BuildError("The C library needs the capi extra: pip install 'foreword[capi]'.") from None
    ffi = FFI()
    ffi.cdef(f'{(_SHIM / "bridge.h").read_text("utf-8")}\nextern "Python+C" {{\n{operations}}}')
    ffi.set_source(_MODULE, '#include "shim.h"')
    ffi.embedding_init_code(
        f"from {_MODULE} import ffi, lib\nfrom foreword.capi.bridge import connect\nconnect(ffi, lib)"
    )
    source = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()):  # cffi announces what it writes
        ffi.emit_c_code(source)
    return source.getvalue()


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _compile(compiler: list[str], python_flags: list[str], work: Path) -> None:
    sources = [*sorted(_SHIM.glob("*.c")), work / "bridge.c"]
    flags = ["-shared", "-fPIC", "-O3", "-DNDEBUG", "-pthread", f"-I{_SHIM}", f"-I{work}"]
    # nodelete: Python cannot be unloaded, so dlclose must leave the library in place.
    linking = ["-Wl,-soname,libforeword.so,-z,nodelete", "-Xlinker", f"--version-script={work / 'exports.map'}", "-ldl"]
    command = [*compiler, *flags, *map(str, sources), *python_flags, *linking, "-o", str(work / "libforeword.so")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(f"{compiler[0]} failed. Name a working gcc or clang in CC.\n{result.stderr.strip()}")


def _pkg_config(out: Path) -> str:
    prefix = re.sub(r"""[\s\\'"#]""", r"\\\g<0>", str(out))
    return (
        f"prefix={prefix}\n\nName: foreword\nDescription: The front end of LLM inference\nVersion: {__version__}\n"
        "Cflags: -I${prefix}\nLibs: -L${prefix} -Wl,-rpath,${prefix} -lforeword\n"
    )
