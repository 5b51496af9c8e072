"""Finds a tritonserver, and works out what it needs to run."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from inflight.errors import InflightError

PYTHON_VARIABLE = "INFLIGHT_TRITON_PYTHON"

_CONTAINER_SERVER = "/opt/tritonserver/bin/tritonserver"

# Describes the interpreter that runs it. Triton's stub ignores PYTHONPATH, so this runs without it too.
_PROBE = """
import ctypes, importlib.metadata, importlib.util, json, os, sys, sysconfig
def find(name):
    spec = importlib.util.find_spec(name)
    return spec and list(spec.submodule_search_locations)[0]
version = "%d.%d" % sys.version_info[:2]
library = "libpython%s.so.1.0" % version
folders = [sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
libdir = next((folder for folder in folders if os.path.exists(os.path.join(folder, library))), None)
try:
    libdir = libdir or (ctypes.CDLL(library) and "")
except OSError:
    pass
needed = ["inflight", "inflight_preprocessing", "inflight_postprocessing", "msgspec", "numpy", "tokenizers"]
print(json.dumps({
    "executable": sys.executable, "version": version, "libdir": libdir, "pytriton": find("pytriton"),
    "missing": [name for name in needed if not find(name)],
    "numpy": find("numpy") and importlib.metadata.version("numpy"),
}))
"""


class LaunchError(InflightError, RuntimeError):
    """The server could not be started, or did not stay up."""


@dataclass(frozen=True)
class Installation:
    command: list[str]
    search_paths: dict[str, list[str]] = field(default_factory=dict)  # folders to put first in these variables
    from_wheel: bool = False


def find_installation(scratch: Path, tritonserver: str | None = None) -> Installation:
    """Prefers a server that is installed to the older one in the `nvidia-pytriton` wheel.

    The wheel's backend folder is put together under `scratch`.
    """
    if tritonserver:
        if not (path := shutil.which(tritonserver)):
            raise LaunchError(f"{tritonserver} is not an executable file")
        return Installation([path])
    python = os.environ.get(PYTHON_VARIABLE)
    if not python and (path := shutil.which("tritonserver") or shutil.which(_CONTAINER_SERVER)):
        return Installation([path])
    return _from_wheel(python or sys.executable, scratch)


def _from_wheel(python: str, scratch: Path) -> Installation:
    try:
        found = json.loads(subprocess.run([python, "-I", "-c", _PROBE], capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode(errors="replace") if isinstance(error, subprocess.CalledProcessError) else error
        raise LaunchError(f"cannot run {python} (see {PYTHON_VARIABLE}): {reason}") from error
    if not found["pytriton"]:
        raise LaunchError(
            f'no tritonserver was found; install one for {python} with: pip install "inflight-llm[server]"'
        )
    if found["missing"]:
        raise LaunchError(
            f"Triton's models run on {python}, which cannot import {', '.join(found['missing'])}. "
            "Install them there, or name their folders in a .pth file: Triton ignores PYTHONPATH"
        )
    if not found["numpy"].startswith("1."):
        raise LaunchError(
            f"the tritonserver of nvidia-pytriton needs NumPy 1.x, and {python} has {found['numpy']}. "
            f'Run pip install "numpy<2", or point {PYTHON_VARIABLE} at an interpreter that has it'
        )
    if found["libdir"] is None:
        raise LaunchError(f"Triton needs libpython{found['version']}.so.1.0, which {python} lacks; install libpython")
    root = Path(found["pytriton"], "tritonserver")
    stub = root / "python_backend_stubs" / found["version"] / "triton_python_backend_stub"
    if not stub.is_file():
        raise LaunchError(f"the tritonserver of nvidia-pytriton does not support Python {found['version']}")

    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    for source in (root / "backends" / "python").iterdir():
        (backend / source.name).symlink_to(source)
    Path(shutil.copy(stub, backend)).chmod(0o700)
    libraries = [str(root.parent.parent / "nvidia_pytriton.libs"), found["libdir"]]
    return Installation(
        [str(root / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"],
        {
            "PATH": [_python3_folder(Path(found["executable"]), scratch)],
            "LD_LIBRARY_PATH": list(filter(None, libraries)),
        },
        from_wheel=True,
    )


def _python3_folder(python: Path, scratch: Path) -> str:
    """A folder whose `python3` is this interpreter. The stub takes its environment from the first one on PATH."""
    beside = python.with_name("python3")
    if beside.exists() and beside.samefile(python):
        return str(python.parent)
    (scratch / "bin").mkdir()
    (scratch / "bin" / "python3").symlink_to(python)
    return str(scratch / "bin")
