"""Compiles the .cu files of this folder with NVRTC, and keeps the binaries on disk. Needs no GPU."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inflight.errors import EngineError

SOURCES = Path(__file__).parent

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inflight" / "kernels"
    return Path(os.environ.get("INFLIGHT_KERNEL_CACHE") or default)


@functools.cache
def nvrtc() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("nvrtc")
        from cupy_backends.cuda.libs import nvrtc
    except (ImportError, RuntimeError) as error:
        raise EngineError(
            "the GPU kernels need CuPy and NVRTC: install inflight-llm with the extra cuda13 or cuda12, "
            f"whichever matches torch's CUDA, or set device to cpu ({error})"
        ) from error
    return nvrtc


@functools.cache
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(SOURCES.glob("*.cuh")))


def compile_cubin(file: str, arch: str, defines: Mapping[str, object]) -> bytes:
    """The binary of one source file for `arch` ("sm_80", "sm_90a"), with `defines` as macros."""
    source = (SOURCES / file).read_text()
    flags = [f"-arch={arch}", "-std=c++17", "-lineinfo", "-default-device"]
    flags += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
    key = hashlib.sha256(repr((source, _headers(), flags, nvrtc().getVersion())).encode()).hexdigest()
    path = cache_folder() / f"{Path(file).stem}-{key[:32]}.cubin"
    if path.exists():
        return path.read_bytes()
    cubin = _run_nvrtc(source, file, [*flags, f"-I{SOURCES}"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(cubin)
        os.replace(partial.name, path)
    except OSError as error:
        logger.warning("cannot keep %s, so it will be compiled again at the next start: %s", path.name, error)
    return cubin


def _run_nvrtc(source: str, file: str, flags: list[str]) -> bytes:
    compiler = nvrtc()
    program = compiler.createProgram(source, file, (), ())
    try:
        compiler.compileProgram(program, flags)
        return compiler.getCUBIN(program)
    except compiler.NVRTCError:
        raise EngineError(f"{file} does not compile with {flags}:\n{compiler.getProgramLog(program)}") from None
    finally:
        compiler.destroyProgram(program)
