"""Fixtures that use a CUDA runtime: NVIDIA's own, or a stand-in that runs on the simulated card."""

import platform

from support import DEPS
from support.compile import compile_library, cuda_headers
from support.routes import ROUTES

SONAMES = {11: "libcudart.so.11.0", 12: "libcudart.so.12", 13: "libcudart.so.13"}


def fake_runtime(major, soname=None):
    flags = [*cuda_headers(major), "-Wl,--default-symver"]
    return compile_library(soname or SONAMES[major], ROUTES / "runtime.c", *flags)


def real_runtime(major, linkage="shared"):
    name = SONAMES[major] if linkage == "shared" else "libcudart_static.a"
    emulated = DEPS / f"{platform.machine()}-cuda-{major}"
    folder = emulated if emulated.exists() else DEPS / f"cuda-{major}"
    [path] = folder.glob(f"nvidia/*/lib/{name}")
    return path


def linked_to(runtime, major):
    return [*cuda_headers(major), runtime, f"-Wl,-rpath,{runtime.parent}", "-lrt"]


def fake_runtime_client(major, soname=None):
    return [ROUTES / "runtime_client.c", *linked_to(fake_runtime(major, soname), major)]


def real_runtime_client(major, linkage):
    return [ROUTES / "runtime_start.c", *linked_to(real_runtime(major, linkage), major)]


def fake_runtime_plugin(major, soname=None):
    return compile_library(f"libclient{major}.so", *fake_runtime_client(major, soname))


def real_runtime_plugin(major, linkage):
    return compile_library(f"lib{linkage}{major}.so", *real_runtime_client(major, linkage))
