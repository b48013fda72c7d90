"""Other people's CUDA bindings, unmodified, under `vramcap run` on a simulated 12 GiB card."""

import sys

import pytest
from support import EXAMPLES, GIB, OUT_OF_MEMORY, VRAMCAP
from support.routes import ROUTES, json_lines

both_drivers = pytest.mark.parametrize("wsl", [0, 1], ids=["native", "wsl"])


def seen_under_cap(bench, *command, **variables):
    run = [VRAMCAP, "run", "--simulate", "12GiB", "--limit", "4GiB", "--"]
    environment = bench.environment(LD_LIBRARY_PATH="", **variables)
    [seen] = json_lines(bench, [*run, *command], environment)
    assert bench.judge.figure("peak") == 4 * GIB
    return seen


@both_drivers
@pytest.mark.parametrize("per_thread", [0, 1], ids=["legacy stream", "per-thread stream"])
def test_cuda_bindings_and_nvidia_ml_py(bench, per_thread, wsl):
    stream = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
    command = sys.executable, ROUTES / "bindings_client.py"
    assert seen_under_cap(bench.configure(sim_wsl=wsl), *command, **stream) == {
        "total": [4 * GIB] * 4,
        "free": [GIB] * 3,
        "used": [3 * GIB] * 2,
        "codes": [0, OUT_OF_MEMORY, OUT_OF_MEMORY, 0],
    }


@both_drivers
def test_cudarc(bench, wsl):
    seen = seen_under_cap(bench.configure(sim_wsl=wsl), EXAMPLES / "cudarc-client")
    assert seen == {"total": 4 * GIB, "free": GIB, "codes": [0, OUT_OF_MEMORY, 0]}
