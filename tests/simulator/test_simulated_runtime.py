"""--simulate puts its own runtime and cuBLAS in place of NVIDIA's, to which a program is linked."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support import DEPS, GIB, ROOT, VRAMCAP
from support.clients import FIXTURES, under_run
from support.compile import compile_library, compile_program
from support.runtimes import linked_to, real_runtime

PER_THREAD = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"
NOT_SIMULATED = "is not simulated: turn off what calls it, or use a real GPU"
CAPPED = under_run("--simulate", "12GiB,8GiB", "--limit", "4GiB")
SIMULATED = under_run("--simulate", "12GiB")

both_runtimes = pytest.mark.parametrize("major", [12, 13])


def built(name, major, *flags, linkage="shared"):
    # RPATH, as in the wheels: unlike RUNPATH, it comes before LD_LIBRARY_PATH.
    linking = [*linked_to(real_runtime(major, linkage), major), "-Wl,--disable-new-dtags"]
    return compile_program(FIXTURES / name, *flags, *linking)


@both_runtimes
@pytest.mark.parametrize(
    "flags, wsl", [([], 0), ([PER_THREAD], 0), ([PER_THREAD], 1)], ids=["legacy", "thread", "wsl"]
)
def test_a_runtime_program_runs_under_the_cap(bench, major, flags, wsl):
    bench.configure(sim_wsl=wsl, sim_cards="12GiB,8GiB")
    ran = bench.execute(*CAPPED, built("runtime.c", major, *flags), env=bench.base)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == [major, 4 * GIB, 4 * GIB, GIB]
    assert [bench.judge.figure("peak", card) for card in (0, 1)] == [0, 4 * GIB]
    said = re.findall("vramcap-sim: (.*)", ran.stderr)
    assert said == [f"cudaDestroyTextureObject {NOT_SIMULATED}"]


@both_runtimes
def test_a_static_runtime_is_told_that_it_needs_a_gpu(bench, major):
    ran = bench.execute(*SIMULATED, built("first_call.c", major, linkage="static"))
    [line] = ran.stderr.splitlines()
    assert "linked in statically" in line and "needs a real GPU" in line
    assert "0" not in ran.stdout.split()


@pytest.mark.parametrize(
    ("package", "named"),
    [
        ("cupy_backends", "CuPy"),
        ("jax_plugins", "JAX"),
        ("onnxruntime", "ONNX Runtime"),
        ("other", "the Python package nvidia"),
    ],
)
def test_a_wheel_that_cannot_run_is_named_also_where_cudnn_asks_for_it(bench, package, named):
    library = compile_library("libasks.so", FIXTURES / "asks_for_tables.c")
    copies = [bench.folder / "site-packages" / it / "libasks.so" for it in (package, "nvidia")]
    for copy in copies:
        copy.parent.mkdir(parents=True)
        shutil.copy(library, copy)
    script = """import ctypes, sys
ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
framework, cudnn = map(ctypes.CDLL, sys.argv[1:])
framework.ask(cudnn.ask)"""
    said = bench.execute(*SIMULATED, sys.executable, "-c", script, *copies).stderr
    assert f"{named} (libasks.so) has NVIDIA's runtime" in said and "-cudart" not in said


def test_cuda_11_fails_cleanly(bench):
    ran = bench.execute(*SIMULATED, built("first_call.c", 11))
    assert ran.returncode == 0 and "0" not in ran.stdout.split()


@pytest.mark.parametrize("inner", [[], ["--simulate", "12GiB"]], ids=["plain", "simulated"])
def test_a_nested_run_keeps_the_runtime_behind_the_shims(bench, inner):
    def preloads(*launcher):
        environment = bench.base | {"LD_PRELOAD": "libm.so.6"}
        printed = bench.execute(*launcher, "printenv", "LD_PRELOAD", env=environment).stdout
        return printed.strip().replace("$PLATFORM/", "")

    expected = f"libm.so.6:{bench.library}:{bench.runtime_libraries}"
    assert preloads(*SIMULATED) == preloads(*SIMULATED, *under_run(*inner)) == expected
    assert preloads(VRAMCAP, "run", "--") == f"libm.so.6:{bench.library}"


@both_runtimes
def test_a_linked_programs_cuda_malloc_goes_through_the_shim(bench, major):
    environment = bench.base | {"LD_DEBUG": "bindings"}
    program = built("runtime.c", major)
    ran = bench.execute(*CAPPED, program, env=environment)
    bound = re.findall(rf"file {re.escape(str(program))} .* to (\S+) .*`(\w+)'", ran.stderr)
    homes = {name: path.rpartition("/")[2] for path, name in bound}
    assert homes["cudaMalloc"] == homes["cudaMemGetInfo"] == "libvramcap.so"
    assert homes["cudaSetDevice"] == f"vramcap-sim-cudart-{major}.so"


def test_a_program_that_never_calls_cuda_does_not_load_the_driver(bench):
    maps = bench.execute(*SIMULATED, "cat", "/proc/self/maps").stdout
    assert "libcudart-sim.so" in maps and "libcuda.so" not in maps


@both_runtimes
def test_cublas_keeps_its_modes_and_computes_nothing(bench, major):
    program = bench.start(*SIMULATED)
    seen = program.python(f"""
blas, handle, mode = ctypes.CDLL("libcublas.so.{major}"), ctypes.c_void_p(), ctypes.c_int()
one, product, at = ctypes.c_float(1), ctypes.c_float(7), ctypes.byref
codes = [
    blas.cublasCreate_v2(at(handle)),
    blas.cublasSetMathMode(handle, 3),
    blas.cublasGetMathMode(handle, at(mode)),
    blas.cublasSscal_v2(handle, 1, at(product), at(one), 1),
    *(blas.cublasSetSmCountTarget(handle, 1) for _ in range(2)),
    blas.cublasDestroy_v2(handle),
    blas.cublasDestroy_v2(None),
]
version = ctypes.CDLL("libcublasLt.so.{major}").cublasLtGetVersion()
result = [codes, mode.value, one.value, version // 10000]
""")
    assert seen == [[0, 0, 0, 0, 15, 15, 0, 1], 3, 1, major]
    assert program.stderr() == f"vramcap-sim: cublasSetSmCountTarget {NOT_SIMULATED}\n"


def test_a_driver_function_that_is_not_simulated_says_so_once(bench):
    program = bench.start().use()
    assert [program.code("cuTexObjectDestroy", 1) for _ in range(2)] == [801, 801]
    assert program.stderr() == f"vramcap-sim: cuTexObjectDestroy {NOT_SIMULATED}\n"


def functions(library, soname):
    listed = subprocess.check_output(["nm", "-D", library], text=True)
    return set(re.findall(rf" T (\w+)@@{re.escape(soname)}$", listed, re.MULTILINE))


def front(bench, library, major):
    paths = bench.runtime_libraries.split(":")
    return next(path for path in paths if path.endswith(f"{library}-{major}.so"))


@both_runtimes
@pytest.mark.parametrize(
    "library, wheels, sample",
    [
        ("cudart", "cuda", "cudaMemcpyAsync_ptsz"),
        pytest.param("cublas", "cublas", "cublasHgemm", marks=pytest.mark.clients),
        pytest.param("cublasLt", "cublas", "cublasLtMatmul", marks=pytest.mark.clients),
    ],
)
def test_every_function_of_nvidias_headers_is_exported(bench, major, library, wheels, sample):
    """The headers are read as text, as some declare a function only for C++, or behind a macro."""
    folder, soname = DEPS / f"{wheels}-{major}", f"lib{library}.so.{major}"
    headers = "".join(path.read_text(errors="replace") for path in folder.rglob("*.h"))
    words = set(re.findall(r"\w+", headers))
    [real] = folder.glob(f"nvidia/*/lib/{soname}")
    public = {it for it in functions(real, soname) if re.sub("_pt(sz|ds)$", "", it) in words}
    assert sample in public
    assert public - functions(front(bench, library, major), soname) == set()


@pytest.mark.parametrize("library, code", [("cudart", 801), ("cublas", 15), ("cublasLt", 15)])
def test_each_function_that_is_not_simulated_says_so_once(bench, library, code):
    listed = (ROOT / f"crates/sim/runtime/names/{library}-missing.txt").read_text()
    names = re.sub("#.*", "", listed).split()
    program = bench.start(*SIMULATED)
    # CUDA 13's runtime simulates a few names that are only a relic in 12's.
    codes = program.python(f"""
library = ctypes.CDLL("lib{library}.so.12")
result = [library[name]() for name in {names} * 2]
""")
    assert set(codes) == {code}
    assert program.stderr().splitlines() == [f"vramcap-sim: {it} {NOT_SIMULATED}" for it in names]
