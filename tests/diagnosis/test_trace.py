"""`--trace`: memory by line of Python."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import DEPS, MIB, ROOT
from support.clients import ALLOCATORS, PYTORCH
from support.jobs import REPLAY, run_reported, verdict

LEAK = """\
import torch
kept = []
while True:
    scratch = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    kept.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
"""
DRIVER = """\
import ctypes, sys, threading
cuda, context = ctypes.{library}("libcuda.so.1"), ctypes.c_void_p()
def take(mib):
    block = ctypes.c_uint64()
    return cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mib << 20)) or block
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
"""
TAKES = """\
def work():
    cuda.cuCtxSetCurrent(context)
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(300 << 20))  # <b>é
    cuda.cuMemFree_v2(take(500))
    take(9000)
thread = threading.Thread(target=work)
thread.start(), thread.join()
print("done"), sys.exit(7)
"""


def traced(bench, source, *flags, python=(PYTORCH,), name="app.py", report="report.json"):
    """The finished run, and its report."""
    (bench.folder / name).write_text(source)
    bench.configure(sim_cards=bench.base.get("VRAMCAP_SIM_CARDS", "rtx3060"))
    card = "--simulate", bench.base["VRAMCAP_SIM_CARDS"]
    ran = bench.vramcap("run", *card, "--trace", "--report", report, *flags, "--", *python, name)
    return ran, json.loads((bench.folder / report).read_text())


def held(moment):
    return {line["line"]: line["bytes"] // MIB for line in moment["lines"]}


def oldest_python():
    found = shutil.which("python3.9")
    ran = found and subprocess.run(
        [found, "-c", "import sys; print(sys.executable)"],
        env=os.environ | {"PYENV_VERSION": "3.9"},
        capture_output=True,
        text=True,
        check=False,
    )
    return ran.stdout.strip() if ran and ran.returncode == 0 else pytest.skip("needs Python 3.9")


@pytest.mark.clients
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_leak_is_put_down_to_its_line_under_every_allocator(bench, allocator):
    bench.configure(PYTORCH_ALLOC_CONF=ALLOCATORS[allocator])
    ran, report = traced(bench, LEAK, "--limit", "2GiB")
    found = verdict(bench)
    assert found["cause"] == "growth" and found["headline"] in ran.stderr
    assert re.search(
        r"app\.py:5 holds grew steadily, by 1\.\d+ GiB in \d+ turns .*MiB a turn", found["headline"]
    )
    (trace,) = report["devices"][0]["traces"]
    lines, peak = held(trace["failure"]), bench.judge.figure("peak") // MIB
    # The rest is the context, and at most two scratch tensors with their rounding.
    assert lines[4] == 64 and peak - 200 - 64 - 160 <= lines[5] <= peak - 200 - 64
    printed = bench.vramcap("explain", "report.json").stdout
    assert re.search(r"app\.py:5 +1\.\d+ GiB +\d+ +[\d.]+ MiB a turn +kept\.append", printed)


TRAIN = """\
import torch; rows = {rows}
{edit}layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
for step in range(3):
    batch = torch.empty(rows, 4096, device="cuda")
    loss = layer(batch).sum()
    loss.backward()
    del batch, loss
import sys, vramcap_trace
vramcap_trace._finish()
print("torch._inductor" in sys.modules)
"""


@pytest.mark.clients
def test_a_passing_peak_is_found_and_its_growth_fails_a_gate(bench):
    ran, report = traced(bench, TRAIN.format(edit="", rows=8192), report="before.json")
    # Reading PyTorch's record would import this, which can break an import of the program's own.
    assert ran.stdout == "False\n"
    (trace,) = report["devices"][0]["traces"]
    peak = held(trace["peak"])
    # The weights belong to the line that made the layer, and their gradient to `backward`.
    assert (peak[2], peak[4]) == (64, 128) and peak[6] >= 64 and 4 not in held(trace["latest"])
    assert {line["file"] for line in trace["peak"]["lines"]} == {"app.py"}
    whole = trace["latest"]["live"] + trace["latest"]["cached"]
    assert whole == bench.judge.figure("peak") - (200 + 48) * MIB

    traced(bench, TRAIN.format(edit="\n\n", rows=16384))
    compare = "explain", "report.json", "--baseline", "before.json", "--fail-if-growth"
    failed = bench.vramcap(*compare, "5%", "--json")
    found = json.loads(failed.stdout)
    assert failed.returncode == 3 and "--fail-if-growth failed" in found["headline"]
    changes = {it["name"]: (it["before"], it["after"]) for it in found["changes"]["by_line"]}
    assert changes["app.py:6"] == (128 * MIB, 256 * MIB) and "app.py:4" not in changes
    assert bench.vramcap(*compare, "1GiB").returncode == 0


FRAGMENTS = """\
import torch
tensor = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
tensor(3000)
kept = tensor(64)
tensor(3100)
"""


@pytest.mark.clients
def test_a_fragmented_cache_is_the_cause_and_expandable_segments_cure_it(bench):
    traced(bench, FRAGMENTS, "--limit", "4GiB")
    found = verdict(bench)
    assert found["cause"] == "fragmented" and found["steps"][0]["sure"]
    plain = "run", "--simulate", "rtx3060", "--limit", "4GiB", "--", PYTORCH, "app.py"
    untraced = bench.vramcap(*plain).stderr
    assert "it needs" not in untraced and "Try `PYTORCH_CUDA_ALLOC_CONF=expand" in untraced
    name, _, value = found["steps"][0]["environment"].partition("=")
    assert bench.vramcap(*plain, env=bench.environment(**{name: value})).returncode == 0


@pytest.mark.clients
def test_a_failure_that_never_reached_the_driver_is_named(bench):
    limit = "import torch; torch.cuda.set_per_process_memory_fraction(0.1)"
    ran, _ = traced(bench, LEAK.replace("import torch", limit))
    assert re.search(r"PyTorch itself had refused \d+ MiB to app.py:[45]", ran.stderr)


RECOMPUTES = """\
import torch, torch.utils.checkpoint
layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
batch = torch.empty(8192, 4096, device="cuda", requires_grad=True)
loss = torch.utils.checkpoint.CheckpointFunction.apply(layer, False, batch).sum()
loss.backward()
"""


@pytest.mark.clients
def test_python_that_the_backward_pass_runs_belongs_to_the_call_of_backward(bench):
    _, report = traced(bench, RECOMPUTES)
    peak = report["devices"][0]["traces"][0]["peak"]
    assert {line["file"] for line in peak["lines"]} == {"app.py"} and held(peak)[5] >= 128 + 64


RANK = """\
import os, torch
rank = int(os.environ["LOCAL_RANK"])
kept = torch.empty((rank + 1) * 100 << 20, dtype=torch.uint8, device=rank)
"""


@pytest.mark.clients
def test_each_rank_of_torchrun_is_traced_on_its_own_card(bench):
    bench.configure(sim_cards="l4,l4", CUDA_VISIBLE_DEVICES="1,0")
    torchrun = PYTORCH, "-m", "torch.distributed.run", "--nproc-per-node=2"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    ran, report = traced(bench, RANK, python=(*torchrun, *rendezvous))
    assert ran.returncode == 0, ran.stderr
    by_card = {it["index"]: [held(one["peak"]) for one in it["traces"]] for it in report["devices"]}
    assert by_card == {1: [{3: 100}], 0: [{3: 200}]}


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
@pytest.mark.parametrize("python", [lambda: sys.executable, oldest_python], ids=["ours", "3.9"])
def test_other_code_is_traced_at_the_driver_call(bench, library, python):
    source, name = DRIVER.format(library=library) + TAKES, "my <b>\x1b.py"
    ran, report = traced(bench, source, "--limit", "2GiB", python=[python()], name=name)
    assert (ran.returncode, ran.stdout) == (7, "done\n")
    (trace,) = report["devices"][0]["traces"]
    assert held(trace["peak"]) == {5: 500, 9: 300} and held(trace["failure"]) == {9: 300}
    assert trace["peak"]["live"] == bench.judge.figure("peak") - 200 * MIB
    assert trace["failure"]["request"]["bytes"] == 9000 * MIB
    printed = bench.vramcap("explain", "report.json", "--html", "page.html").stdout
    page = (bench.folder / "page.html").read_text()
    assert "my <b>\\u{1b}.py:9" in printed and "# <b>é" in printed
    assert "my &#60;b&#62;\\u{1b}.py:9" in page and "# &#60;b&#62;é" in page
    assert "\x1b" not in printed + page + ran.stderr


def test_a_fault_in_the_tracer_leaves_the_program_alone(bench):
    sabotage = "sys.modules['vramcap_tally'].Tally.add = None\n"
    source = DRIVER.format(library="CDLL") + sabotage + TAKES
    ran, report = traced(bench, source, python=[sys.executable])
    assert (ran.returncode, ran.stdout) == (7, "done\n") and "Traceback" not in ran.stderr
    assert sum("--trace has stopped" in note for note in report["notes"]) == 1


def test_a_python_that_takes_no_gpu_memory_gets_no_thread(bench):
    source = "import os; print(len(os.listdir('/proc/self/task')))"
    ran, _ = traced(bench, source, python=[sys.executable])
    assert ran.stdout == "1\n"


def test_a_python_that_ignores_its_environment_is_traced_all_the_same(bench):
    source = DRIVER.format(library="CDLL") + "take(100); print(sys.path, dir())"
    ran, report = traced(bench, source, python=[sys.executable, "-I"])
    assert held(report["devices"][0]["traces"][0]["peak"]) == {5: 100}
    assert (ran.stdout, ran.stderr) == (bench.execute(sys.executable, "-I", "app.py").stdout, "")


GREEN = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
YIELDS = """\
take(100)
import os, time
# A green tracer would hang the program in the sleep, or at its exit.
if len(os.listdir("/proc/self/task")) != 2:
    os._exit(1)
time.sleep(0.01), print("done")
"""


@pytest.mark.parametrize("flags", [[], ["-I"]], ids=["hooked first", "patched first"])
@pytest.mark.parametrize("library", GREEN)
def test_the_tracer_has_a_real_thread_among_green_ones(bench, library, flags):
    patch = f"import sys; sys.path.append('{DEPS}/green-threads'); {GREEN[library]}; "
    source = patch + DRIVER.format(library="PyDLL") + YIELDS
    ran, report = traced(bench, source, python=[sys.executable, *flags])
    assert (ran.returncode, ran.stdout) == (0, "done\n"), ran.stderr
    assert held(report["devices"][0]["traces"][0]["peak"]) == {5: 100}


def test_a_run_with_no_python_says_that_nothing_was_traced(bench):
    ran, report = run_reported(bench, [REPLAY, "tactics"], "--trace")
    assert "saw no Python process" in ran.stderr and "saw no Python process" in report["notes"][-1]


def test_the_tally_stays_the_same_size_however_many_sites_come_and_go(bench):
    script = """
import pickle, vramcap_sites, vramcap_tally
tally, sites = vramcap_tally.Tally(), vramcap_sites.Sites()
for second in range(40_000):
    site = sites.of([(f"<cell {second}>", 1, "f")])
    tally.add(second, site, 512), tally.loops.add(second, site, second, 512)
    tally.remove(site, 512), tally.loops.remove(second)
print(len(pickle.dumps((tally, sites))))
"""
    environment = bench.environment(PYTHONPATH=ROOT / "python/hook", PYTHONDONTWRITEBYTECODE=1)
    ran = bench.execute(sys.executable, "-S", "-c", script, env=environment, check=True)
    assert int(ran.stdout) < 4 * MIB


FLOOD = """\
def spin():
    while True: pass
sys.setswitchinterval(1000)
first = take(1000)
for _ in range(10_000):
    cuda.cuMemFree_v2(take(2))
cuda.cuMemFree_v2(first)
sys.setswitchinterval(0.005)
threading.Thread(target=spin, daemon=True).start()
"""


def test_a_caller_that_keeps_the_gil_loses_no_free_and_is_told_what_was_missed(bench):
    _, report = traced(bench, DRIVER.format(library="PyDLL") + FLOOD, python=[sys.executable])
    (trace,) = report["devices"][0]["traces"]
    assert trace["peak"]["live"] == 1002 * MIB and trace["latest"]["live"] == 0
    assert any("fell behind" in note for note in report["notes"])


PARTS = """\
import atexit, torch
def make():
    return torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)])
with torch.device("cuda"):
    model = make()
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
atexit.register(lambda: [torch.cuda.synchronize() for _ in range(9)])
for rows in (8, 8, 24576):
    model(torch.empty(rows, 4096, device="cuda")).sum().backward()
    optimizer.step()
"""


@pytest.mark.clients
def test_memory_is_split_into_its_parts_and_the_advice_follows_the_largest(bench):
    ran, report = traced(bench, PARTS, "--limit", "2600MiB")
    failure = report["devices"][0]["traces"][0]["failure"]
    parts = {name: size // MIB for name, size in failure["parts"].items()}
    assert sum(failure["parts"].values()) == failure["live"]
    # cuBLAS's workspaces are taken by the layers.
    assert 2 * 384 <= parts.pop("activations") < 2 * 384 + 32
    assert parts == {"weights": 256, "gradients": 256, "optimizer": 512, "other": 384}
    # What it does as it exits is no sign that it survived.
    assert "Out of memory" in ran.stderr and "PyTorch in app.py" in ran.stderr
    assert "Activations are the largest" in ran.stderr and "optimiser state 512 MiB" in ran.stderr
    (weights,) = [it for it in failure["lines"] if it["line"] == 3]
    assert [it["line"] for it in weights["callers"]] == [5]
    printed = bench.vramcap("explain", "report.json", "--html", "page.html").stdout
    assert re.search(r"gradients +256 MiB", printed) and re.search(r"app.py:3 .* app.py:5", printed)
    assert "<td>optimiser state</td>" in (bench.folder / "page.html").read_text()


HOLDS = """\
import sys, torch, vramcap_owners
layer = torch.nn.Linear(64, 32, bias=False, device="cuda")
plain = torch.zeros(8, device="cuda", requires_grad=True)
sparse = torch.nn.Parameter(torch.eye(4).to_sparse().cuda())
optimizer = torch.optim.SGD([layer.weight, plain, sparse], momentum=0.9)
moment = optimizer.state[plain]["momentum_buffer"] = torch.zeros(16, device="cuda")[8:]
watched = layer.weight, plain, moment, optimizer, optimizer.state, optimizer.param_groups
counts = set()
def count(frame, *_):
    frame.f_trace_opcodes = True
    counts.add(tuple(map(sys.getrefcount, watched)))
    return count
sys.settrace(count)
model = vramcap_owners.Model(torch)
sys.settrace(None)
print(len(counts), model.trained)
print(*[model.parts[it.untyped_storage().data_ptr()] for it in watched[:3]])
"""


@pytest.mark.clients
def test_the_search_for_weights_holds_nothing_whenever_the_program_could_run(bench):
    """Threads take turns between instructions, and there `del model` must still free the model."""
    ran, _ = traced(bench, HOLDS)
    sizes, parts = ran.stdout.splitlines()
    assert parts == "weights weights optimizer", ran.stderr
    assert sizes in ("1 {(0, 8192): 1, (0, 32): 1}", "1 {(0, 32): 1, (0, 8192): 1}")
