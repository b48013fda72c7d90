"""Builds C fixtures, once for each set of inputs.

    compile_program(FIXTURES / "x.c", *link_driver(bench), *cuda_headers(), "-DSTEPS=3")
    compile_library("libplugin.so", FIXTURES / "plugin.c", "-Wl,-z,now")

Arguments go to the compiler in order. Give input files as `Path`s, so that a change rebuilds them.
"""

import fcntl
import hashlib
import subprocess
from pathlib import Path

from support import BUILD, DEPS, ROOT

FIXTURES = ROOT / "tests/fixtures"
COMMON_FLAGS = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread"]


def cuda_headers(major=13):
    """Flags for NVIDIA's cuda.h and cuda_runtime_api.h, and in 13 for nvml.h."""
    folders = sorted((DEPS / f"cuda-{major}").glob("nvidia/*/include"))
    assert folders, f"no CUDA {major} headers in {DEPS}: run scripts/fetch-deps"
    return [f"-isystem{folder}" for folder in folders]


def link_driver(bench):
    """Flags that link to the simulated driver and NVML, whichever of them is used."""
    return [f"-L{bench.card_libraries}", "-Wl,--as-needed", "-lcuda", "-lnvidia-ml"]


def compile_program(source, *arguments):
    return build(source.stem, [source, *arguments])


def compile_library(name, source, *arguments):
    """`name` is both the file's name and its soname."""
    return build(name, ["-shared", "-fPIC", f"-Wl,-soname,{name}", source, *arguments])


def fingerprint(command):
    digest = hashlib.sha256(repr(command).encode())
    for path in (argument for argument in command if isinstance(argument, Path)):
        headers = sorted(path.parent.glob("*.h")) + sorted((ROOT / "include").glob("*.h"))
        for file in [path, *headers] if path.suffix in (".c", ".cpp") else [path]:
            status = file.stat()
            digest.update(f"{file} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]


def build(name, arguments):
    is_cpp = any(str(argument).endswith(".cpp") for argument in arguments)
    command = ["c++" if is_cpp else "cc", *COMMON_FLAGS, *arguments, "-ldl"]
    folder = BUILD / "fixtures" / fingerprint(command)
    folder.mkdir(parents=True, exist_ok=True)
    output, unfinished = folder / name, folder / "unfinished"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(output)
    return output
