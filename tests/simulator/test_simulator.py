"""The simulated driver's own behaviour, with no preload. Each scenario gets a fresh process."""

import ctypes
import os
import random
import re
import select
import signal
import struct
import subprocess
import sys
import threading
from ctypes import byref, c_int, c_uint64, c_void_p

import pynvml
import pytest
from cuda.bindings import driver as bindings
from support import BUILD, DEPS, GIB, MIB, ROOT, wait_until
from support.compile import FIXTURES, compile_program, cuda_headers, link_driver
from support.groups import background
from support.program import HOST, HOST_NUMA, OUT

LIBS = (
    BUILD
    / "embedded/x86_64-unknown-linux-gnu"
    / ("release" if BUILD.name == "release" else "embedded-dev")
)
SCENARIOS = {}


def scenario(shared=False, **settings):
    """Runs the test's body in a child, on cards with these VRAMCAP_SIM_* settings."""

    def register(body):
        SCENARIOS[body.__name__] = body

        def test(tmp_path):
            links = {"libcuda.so.1": "cuda", "libnvidia-ml.so.1": "nvml"}
            if "WSL" in settings:
                links |= {"libcuda.so.1": "wsl", "libcuda.so.1.1": "cuda"}
            for name, crate in links.items():
                (tmp_path / name).symlink_to(LIBS / f"libvramcap_sim_{crate}.so")
            env = {k: v for k, v in os.environ.items() if not k.startswith(("VRAMCAP_SIM", "CUDA"))}
            env |= {f"VRAMCAP_SIM_{name}": value for name, value in settings.items()}
            env |= {"VRAMCAP_SIM_DIR": str(tmp_path / "cards") if shared else ""}
            env |= {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
            subprocess.run(
                [sys.executable, __file__, body.__name__], env=env, check=True, timeout=120
            )

        return test

    return register


class Driver:
    """Calls by exact exported name, with every integer passed in 64 bits."""

    def __init__(self):
        self.lib = ctypes.CDLL("libcuda.so.1")
        self.lib.vramcapSimRead.restype = self.lib.vramcapSimCalls.restype = c_uint64

    def code(self, name, *args):
        return self.lib[name](*(c_uint64(a) if isinstance(a, int) else a for a in args))

    def do(self, name, *args):
        code = self.code(name, *args)
        assert code == 0, f"{name} gave {code}"

    def get(self, name, *args):
        """The result that a call writes to its first argument."""
        self.do(name, byref(out := c_uint64()), *args)
        return out.value

    def refusal(self, name, *args):
        return self.code(name, byref(c_uint64()), *args)

    def read(self, figure, card=0):
        return self.lib.vramcapSimRead(card, figure.encode())

    def start(self):
        self.do("cuInit", 0)
        self.do("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", 0))

    def map(self, handle, size):
        address = self.get("cuMemAddressReserve", size, 0, 0, 0)
        self.do("cuMemMap", address, size, 0, handle, 0)
        self.do("cuMemSetAccess", address, size, words(1, 0, 3), 1)
        return address

    def end_capture(self, stream):
        return self.code("cuStreamEndCapture", stream, byref(graph := c_uint64())), graph.value


def words(*values):
    """A struct of 32-bit members, zero after those given."""
    return (ctypes.c_uint32 * 64)(*values)


def props(location=1, handle_types=0):
    return words(1, handle_types, location, 0)


def fork(body):
    if pid := os.fork():
        return pid
    try:
        body()
        os._exit(0)
    finally:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def succeeds(pid):
    return os.waitpid(pid, 0)[1] == 0


def nvml_card(index=0):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(index)


@scenario(CARDS="4GiB,8GiB", DESKTOP="1GiB")
def test_nvidias_bindings_agree_on_a_renumbered_private_card(cu):
    card = nvml_card(1)
    assert pynvml.nvmlDeviceGetMemoryInfo(card).free == 7 * GIB
    os.environ["CUDA_VISIBLE_DEVICES"] = pynvml.nvmlDeviceGetUUID(card)[:8] + ",7,0"
    assert bindings.cuInit(0) == (0,) and bindings.cuDeviceGetCount() == (0, 1)
    bindings.cuCtxSetCurrent(bindings.cuDevicePrimaryCtxRetain(0)[1])
    assert bindings.cuMemAlloc(GIB)[0] == 0 and bindings.cuMemAlloc(7 * GIB)[0] == 2
    assert bindings.cuMemGetInfo() == (0, 6 * GIB, 8 * GIB)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
    assert (memory.total - memory.reserved, memory.used) == (8 * GIB, 2 * GIB)
    [process] = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    assert (process.pid, process.usedGpuMemory) == (os.getpid(), GIB)


@scenario(PAGE="3MiB")
def test_bad_setting_fails_init(cu):
    assert cu.code("cuInit", 0) == 100 and cu.refusal("cuMemAlloc_v2", 1) == 3


@scenario(CARDS="141GiB", CONTEXT="300MiB")
def test_plain_blocks_round_share_pages_and_end_with_their_context(cu):
    cu.start()
    small = [cu.get("cuMemAlloc_v2", 1) for _ in range(4097)]
    assert cu.read("used") == 304 * MIB
    for address in small[1:]:
        cu.do("cuMemFree_v2", address)
    assert cu.read("used") == 302 * MIB and cu.code("cuMemFree_v2", small[1]) == 1
    assert [cu.refusal("cuMemAlloc_v2", size) for size in (0, 2**64 - 1)] == [1, 2]
    large = cu.get("cuMemAlloc_v2", 140 * GIB + 1)
    cu.do("cuMemsetD16_v2", large, 0x6261, 3)
    assert ctypes.string_at(large, 7) == b"ababab\0"
    cu.do("cuMemsetD8_v2", large + 1, 0, 140 * GIB)
    assert ctypes.string_at(large, 3) == b"a\0\0"
    ctypes.memset(cu.get("cuMemAlloc", 8), 1, 8)
    cu.get("cuMemHostAlloc", MIB, 3)
    cu.get("cuArrayCreate_v2", words(1000, 0, 1001, 0, 0x20, 1))
    cu.get("cuMemCreate", 2 * MIB, props(), 0)
    assert (cu.read("used"), cu.read("host")) == (140 * GIB + 312 * MIB, MIB)
    cu.do("cuDevicePrimaryCtxReset", 0)
    assert (cu.read("used"), cu.read("host")) == (2 * MIB, 0)


@scenario()
def test_pool_keeps_pending_frees_until_a_synchronisation(cu):
    cu.start()
    pool, stream = cu.get("cuMemPoolCreate", props()), cu.get("cuStreamCreate", 1)
    first, second = (cu.get("cuMemAllocFromPoolAsync", n * MIB, pool, stream) for n in (40, 8))
    cu.do("cuMemFreeAsync", first, stream)
    cu.do("cuMemPoolTrimTo", pool, 0)
    figures = [cu.read(f"pool_{figure}") // MIB for figure in ("reserved", "idle", "trimmable")]
    assert figures == [64, 56, 0]
    cu.do("cuStreamQuery", stream)
    assert cu.read("pool_trimmable") == 32 * MIB
    cu.do("cuStreamSynchronize", stream)
    cu.do("cuMemPoolDestroy", pool)
    cu.do("cuMemFreeAsync", second, stream)
    assert cu.read("used") == 32 * MIB
    cu.do("cuCtxSynchronize")
    assert cu.read("used") == 0


@scenario()
def test_handle_lives_while_referenced_mapped_or_exported(cu):
    cu.start()
    handle = cu.get("cuMemCreate", 4 * MIB, props(handle_types=1), 0)
    address = cu.map(handle, 4 * MIB)
    cu.do("cuMemcpyHtoD_v2", address, b"kept", 4)
    assert cu.code("cuMemUnmap", address, 2 * MIB) == 1
    cu.do("cuMemUnmap", address, 4 * MIB)
    cu.do("cuMemMap", address, 4 * MIB, 0, handle, 0)
    assert cu.code("cuMemsetD8_v2", address, 0, 1) == 1, "no access was set"
    cu.do("cuMemRelease", handle)
    assert cu.get("cuMemRetainAllocationHandle", address + 9) == handle
    fd = cu.get("cuMemExportToShareableHandle", handle, 1, 0)
    cu.do("cuMemUnmap", address, 4 * MIB)
    cu.do("cuMemRelease", handle)
    imported = cu.get("cuMemImportFromShareableHandle", fd, 1)
    os.close(fd)
    address = cu.map(imported, 4 * MIB)
    cu.do("cuMemRelease", imported)
    assert ctypes.string_at(address, 4) == b"kept" and cu.read("used") == 4 * MIB
    cu.do("cuMemUnmap", address, 4 * MIB)
    assert cu.read("used") == 0


@scenario()
def test_unsafe_call_invalidates_a_capture_unless_relaxed(cu):
    cu.start()
    stream = cu.get("cuStreamCreate", 0)
    for capture_mode, thread_mode, code in [(0, 0, 900), (0, 1, 0), (0, 2, 0), (1, 0, 0)]:
        codes = []

        def allocate(mode=thread_mode, codes=codes):
            cu.start()
            cu.do("cuThreadExchangeStreamCaptureMode", byref(c_int(mode)))
            codes.append(cu.refusal("cuMemAlloc_v2", 1))

        cu.do("cuStreamBeginCapture_v2", stream, capture_mode)
        (thread := threading.Thread(target=allocate)).start()
        thread.join()
        assert (codes, cu.end_capture(stream)[0]) == ([code], 901 if code else 0)
    cu.do("cuGraphDestroy", stale := cu.get("cuGraphCreate", 0))
    cu.do("cuStreamBeginCapture_v2", stream, 2)
    assert cu.code("cuGraphDestroy", stale) == 1, "the handle is now the capture's own graph"
    assert cu.code("cuStreamSynchronize", 0) == 906 and cu.read("invalidated_captures") == 2


@scenario()
def test_graph_memory_is_taken_at_launch_and_returned_by_a_trim(cu):
    cu.start()
    stream = cu.get("cuStreamCreate", 1)
    cu.do("cuStreamBeginCapture_v2", stream, 0)
    cu.do("cuMemFreeAsync", cu.get("cuMemAllocAsync", 96 * MIB, stream), stream)
    outliving = cu.get("cuMemAllocAsync", 32 * MIB, stream)
    cu.do("cuMemsetD8Async", outliving, ord("g"), 2, stream)
    executable = cu.get("cuGraphInstantiateWithFlags", cu.end_capture(stream)[1], 0)
    assert cu.read("used") == 0
    cu.do("cuGraphLaunch", executable, stream)
    assert ctypes.string_at(outliving, 2) == b"gg"
    assert cu.code("cuGraphLaunch", executable, stream) == 1
    reserves = []
    for step in [("cuGraphExecDestroy", executable), ("cuCtxSynchronize",)]:
        cu.do(*step)
        cu.do("cuDeviceGraphMemTrim", 0)
        reserves.append(cu.read("graph_reserved") // MIB)
    cu.do("cuMemFree_v2", outliving)
    cu.do("cuDeviceGraphMemTrim", 0)
    assert reserves == [96, 32] and cu.read("used") == 0


@scenario()
def test_what_outlives_a_graph_uses_the_memory_of_earlier_ones_in_its_stream(cu):
    cu.start()
    first, second = cu.get("cuStreamCreate", 1), cu.get("cuStreamCreate", 1)
    reserves = []
    for stream, size, is_freed in (first, 256, True), (first, 256, False), (second, 32, True):
        cu.do("cuStreamBeginCapture_v2", stream, 0)
        pointer = cu.get("cuMemAllocAsync", size * MIB, stream)
        if is_freed:
            cu.do("cuMemFreeAsync", pointer, stream)
        executable = cu.get("cuGraphInstantiateWithFlags", cu.end_capture(stream)[1], 0)
        cu.do("cuGraphLaunch", executable, stream)
        reserves.append(cu.read("graph_reserved") // MIB)
    assert reserves == [256, 256, 288]


@scenario(WSL="1", BLIND="1", DESKTOP="1GiB")
def test_wsl_has_a_thin_loader_and_grants_past_the_card(cu):
    cu.start()
    cu.do("cuGetProcAddress", b"cuInit", byref(found := c_void_p()), 12000, 0)
    assert found.value not in (None, ctypes.cast(cu.lib.cuInit, c_void_p).value)
    assert cu.get("cuMemGetInfo_v2", None) == 12 * GIB
    assert cu.refusal("cuMemCreate", 12 * GIB, props(), 0) == 2
    assert cu.refusal("cuMemCreate", 2 * MIB, props(location=3), 0) == 801
    assert cu.refusal("cuMemHostAlloc", 501 * MIB, 3) == 2
    cu.get("cuMemAlloc_v2", 13 * GIB)
    assert pynvml.nvmlDeviceGetMemoryInfo(nvml_card()).free == 0
    (listed,) = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_card())
    assert (listed.pid, listed.usedGpuMemory) == (os.getpid(), None)


@scenario()
def test_injected_failure_skips_repeats_and_changes_nothing(cu):
    cu.start()
    for name in (b"cuMemAlloc_v2", b"*"):
        cu.code("vramcapSimFail", name, 1, 2, 700)
        assert [cu.refusal("cuMemAlloc_v2", GIB) for _ in range(4)] == [0, 700, 700, 0]
    assert (cu.read("used"), cu.lib.vramcapSimCalls(b"cuMemAlloc_v2")) == (4 * GIB, 8)


@scenario(shared=True)
def test_memory_ends_with_its_process_and_not_with_descriptors_or_children(cu):
    test_ended, test_ends = os.pipe()

    def holder():
        cu.start()
        cu.get("cuMemAlloc_v2", 5 * GIB)
        assert succeeds(fork(lambda: os._exit(cu.code("cuInit", 0) != 3)))
        fork(lambda: (os.close(test_ends), os.read(test_ended, 1)))
        os.closerange(3, 4096)
        os.kill(os.getpid(), signal.SIGSTOP)
        os.execvp("sh", ["sh", "-c", "kill -STOP $$"])

    pid = fork(holder)
    for expected in (5 * GIB, 0):
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        assert cu.read("used") == expected
        os.kill(pid, signal.SIGCONT)
    assert succeeds(fork(lambda: (cu.start(), cu.get("cuMemAlloc_v2", 4 * GIB))))
    cu.start()
    cu.get("cuMemAlloc_v2", 3 * GIB)
    assert cu.read("peak") == 5 * GIB, "the dead do not count"


@scenario(shared=True, CARDS="10GiB")
def test_racing_processes_can_be_stopped_and_killed(cu):
    started, has_started = os.pipe()

    def racer():
        cu.start()
        os.write(has_started, b".")
        while True:
            if cu.code("cuMemAlloc_v2", byref(address := c_uint64()), 3 * GIB) == 0:
                cu.do("cuMemFree_v2", address)

    def start_racer():
        pid = fork(racer)
        os.read(started, 1)
        return pid

    racers = [start_racer() for _ in range(6)]
    try:
        for _ in range(150):
            os.kill(random.choice(racers), signal.SIGSTOP)
            os.kill(racers[0], signal.SIGKILL)
            assert os.WIFSIGNALED(os.waitpid(racers.pop(0), 0)[1])
            racers.append(start_racer())
            assert cu.read("used") in (0, 3 * GIB, 6 * GIB, 9 * GIB)
    finally:
        for pid in racers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    assert cu.read("peak") in (6 * GIB, 9 * GIB) and cu.read("used") == 0


@scenario(shared=True)
def test_ipc_shows_the_exporters_bytes_at_no_charge(cu):
    class Shared(ctypes.Structure):
        _fields_ = (("words", c_uint64 * 8),)

    def importer():
        shared = Shared.from_buffer_copy(os.read(reader, 64))
        cu.start()
        address = cu.get("cuIpcOpenMemHandle_v2", shared, 1)
        assert cu.get("cuIpcOpenMemHandle_v2", shared, 1) == address
        assert ctypes.string_at(address, 4) == b"ping" and cu.read("process") == 0
        cu.do("cuMemcpyHtoD_v2", address, b"pong", 4)

    reader, writer = os.pipe()
    pid = fork(importer)
    cu.start()
    address = [cu.get("cuMemAlloc_v2", 100) for _ in range(2)][1]
    cu.do("cuMemcpyHtoD_v2", address, b"ping", 4)
    cu.do("cuIpcGetMemHandle", byref(shared := Shared()), address)
    os.write(writer, bytes(shared))
    assert succeeds(pid) and ctypes.string_at(address, 4) == b"pong"


@scenario(LAZY_MANAGED="1")
def test_lazy_managed_memory_is_resident_once_touched(cu):
    cu.start()
    filled, fetched, unused = (cu.get("cuMemAllocManaged", GIB, 1) for _ in range(3))
    cu.do("cuMemPrefetchAsync", fetched, GIB, 2**32 - 1, 0)
    assert cu.read("used") == 0
    cu.do("cuMemsetD8_v2", filled + 5, 1, 1)
    assert cu.read("used") == GIB
    for _ in range(2):
        cu.do("cuMemPrefetchAsync", fetched, GIB, 0, 0)
    cu.do("cuMemFree_v2", unused)
    assert cu.read("used") == 2 * GIB
    cu.do("cuDevicePrimaryCtxReset_v2", 0)
    assert cu.read("used") == 0


@scenario()
def test_answers_that_clients_probe_for(cu):
    cu.start()
    assert cu.refusal("cuMemCreate", 100 * GIB, props(handle_types=8), 0) == 801
    assert cu.refusal("cuMemRetainAllocationHandle", cu.get("cuMemAlloc_v2", GIB)) == 1
    managed_pool = cu.get("cuMemGetDefaultMemPool", words(1, 0), 2)
    cu.get("cuMemAllocFromPoolAsync", GIB, managed_pool, 0)
    assert (cu.read("used"), cu.read("process")) == (2 * GIB, 2 * GIB)


@scenario(FABRIC="denied")
def test_a_fabric_handle_can_be_denied(cu):
    cu.start()
    assert cu.refusal("cuMemCreate", 100 * GIB, props(handle_types=8), 0) == 800


@scenario()
def test_a_recapture_replaces_the_work_of_a_graph_of_the_same_shape(cu):
    cu.start()
    stream, block = cu.get("cuStreamCreate", 1), cu.get("cuMemAlloc_v2", 1)
    cu.do("cuStreamBeginCapture_v2", stream, 0)
    cu.do("cuMemsetD8Async", block, 1, 1, stream)
    _, graph = cu.end_capture(stream)
    cu.do("cuStreamBeginRecaptureToGraph", stream, 0, graph, 0, 0)
    cu.do("cuMemsetD8Async", block, 2, 1, stream)
    assert cu.end_capture(stream) == (0, graph)
    cu.do("cuGraphLaunch", cu.get("cuGraphInstantiateWithFlags", graph, 0), stream)
    assert ctypes.string_at(block, 1) == b"\2"
    cu.do("cuStreamBeginRecaptureToGraph", stream, 0, graph, 0, 0)
    assert cu.end_capture(stream) == (1, 0)


@pytest.mark.parametrize("pids", ["own", "host", "namespace"])
def test_what_nvml_lists_of_two_processes_that_are_both_pid_1(bench, pids):
    container = "unshare", "--map-root-user", "--pid", "--kill-child"
    if bench.execute(*container, "true").returncode:
        pytest.skip("PID namespaces are not allowed here")
    first, second = (bench.configure(sim_nvml_pids=pids).start(*container).use() for _ in range(2))
    first.alloc(GIB)
    second.alloc(2 * GIB)
    first.ok("nvmlInit_v2")
    device = first.ok("nvmlDeviceGetHandleByIndex_v2", 0, OUT)
    listing = "nvmlDeviceGetComputeRunningProcesses", device, struct.pack("I", 2), bytes(32)
    _, count, entries = first.call(*listing)
    listed = list(struct.iter_unpack("I4xQ", entries))[: count[0]]
    if pids == "host":
        assert [size for _, size in listed] == [GIB, 2 * GIB]
        assert len({1, *(pid for pid, _ in listed)}) == 3
    else:
        assert listed == [(1, GIB), (1, 2 * GIB)][: 2 if pids == "own" else 1]


@pytest.mark.parametrize("place", [HOST, HOST_NUMA])
def test_cuda_13_0_has_default_host_pools_that_cannot_say_where_they_are(bench, place):
    location = struct.pack("2i", place, 0)

    def answers(**variables):
        program = bench.start(env=bench.environment(**variables)).use()
        pool = program.ok("cuMemGetDefaultMemPool", OUT, location, 1)
        assert program.ok("cuMemGetMemPool", OUT, location, 1) == pool
        program.ok("cuMemAllocFromPoolAsync", OUT, 32 * MIB, pool, 0)
        assert program.ok("cuMemPoolGetAttribute", pool, 5, OUT) == 32 * MIB
        assert program.figure("process") == 0
        return {program.code("cuMemPoolGetAttribute", pool, number, OUT) for number in range(9, 14)}

    assert answers(sim_cuda="13.0") == {1}
    assert answers(sim_host_pools="both") == {0}


def onlookers(bench, count):
    source = FIXTURES / "conformance/onlookers.c"
    return background(bench, compile_program(source, *cuda_headers(), *link_driver(bench)), count)


def kill_and_wait(pid):
    ended = os.pidfd_open(int(pid))
    signal.pidfd_send_signal(ended, signal.SIGKILL)
    select.select([ended], [], [])
    os.close(ended)


def test_every_death_among_128_shows_at_once(bench):
    with onlookers(bench, 128) as parent:
        pids = sorted(parent.stdout.readline().split(), key=int)
        for dead, pid in enumerate(pids[:8]):
            assert bench.judge.figure("used") == (128 - dead) * 2 * MIB
            kill_and_wait(pid)


def test_a_crowd_starts_with_little_work_and_its_dead_refuse_nobody(bench):
    last, before = bench.start().use(), os.times()
    with onlookers(bench, 1030) as parent:
        pids = sorted(parent.stdout.readline().split(), key=int)
        assert last.figure("used") == 1030 * 2 * MIB
        kill_and_wait(pids[0])
        last.free(last.alloc(12 * GIB - 1029 * 2 * MIB))
        kill_and_wait(pids[1])
        wait_until(lambda: last.figure("used") == 1028 * 2 * MIB)
        parent.stdin.close()
        parent.wait()
        assert last.figure("used") == 0
    # Processor time, which other programs do not add to. This is far above the usual, and far below
    # that of probing everybody for every figure.
    after = os.times()
    assert sum(after[2:4]) - sum(before[2:4]) < 40


def table():
    """Each export's name, with the number of its arguments."""
    rows = re.findall(r"\[(cu.*?)\]\s*\((.*?)\)\s*=>", source("sim/api/src/table.rs"), re.DOTALL)
    return {name: args.count(":") for names, args in rows for name in re.findall(r"cu\w+", names)}


def source(path):
    return (ROOT / "crates" / path).read_text()


def test_lookups_answer_as_the_real_driver_does():
    script = """
import ctypes as c, sys
lib, names = c.CDLL(sys.argv[1]), sys.argv[2:]
exports = {c.cast(lib[name], c.c_void_p).value: name for name in names}
assert len(exports) == len(names), "two exports share an address"
for name in sorted({name.split("_")[0] for name in names}) + ["", "cuMemAlloc_v2"]:
    for version in (v for v in range(0, 13040, 10) if v % 1000 < 100):
        for flags in range(5):
            found, status = c.c_void_p(7), c.c_int(7)
            ask = name.encode(), c.byref(found), version, c.c_uint64(flags)
            codes = lib.cuGetProcAddress(*ask), lib.cuGetProcAddress_v2(*ask, c.byref(status))
            print(name, version, flags, codes, status.value, exports.get(found.value, "absent"))
"""
    missing = re.search(r"missing \{(.*?)\}", source("sim/api/src/table.rs"), re.DOTALL)[1]
    # Recapture is newer than either driver's version.
    names = [name for name in table() if "Recapture" not in name] + re.findall(r"cu\w+", missing)
    real, ours = (
        subprocess.check_output([sys.executable, "-c", script, path, *names], text=True)
        for path in (DEPS / "driver-13.2/cuda-compat/libcuda.so.1", LIBS / "libvramcap_sim_cuda.so")
    )
    pairs = list(zip(real.splitlines(), ours.splitlines(), strict=True))
    # The real driver also has legacy forms that are not simulated.
    assert not [pair for pair in pairs if pair[0] != pair[1] and "0) 0 absent" not in pair[0]][:5]


def test_signatures_and_layouts_match_nvidias_header():
    include = next(DEPS.glob("cuda-13/**/cuda.h")).parent
    compiler = ["cc", "-xc", "-", f"-I{include}"]
    header = subprocess.check_output(
        [*compiler, "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL"],
        input="#include <cuda.h>",
        text=True,
    )
    declared = {
        name: 0 if args.strip() in ("", "void") else args.count(",") + 1
        for name, args in re.findall(r"CUresult\s+(cu\w+)\s*\(([^;]*)\)\s*;", header)
    }
    for name, count in table().items():
        assert declared.get(name, declared.get(re.sub("_pt..$", "", name))) == count, name
    layouts = re.findall(r'= "(\w+)", (\d+) \{', source("sim/api/src/layouts.rs"))
    checks = [f'_Static_assert(sizeof({name}) == {size}, "{name}");' for name, size in layouts]
    assert checks
    program = "\n".join(["#include <cuda.h>", *checks])
    subprocess.run([*compiler, "-fsyntax-only"], input=program, text=True, check=True)


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](Driver())


def test_a_kernel_has_attributes_and_rejects_impossible_ones(bench):
    program = bench.configure(sim_cards="h100").start().use()
    kernel = program.ok("cuModuleGetFunction", OUT, program.ok("cuModuleLoadData", OUT, "x"), "k")
    threads, binary_version, dynamic_shared = 0, 6, 8
    assert program.ok("cuFuncGetAttribute", OUT, threads, kernel) == 1024
    assert program.ok("cuFuncGetAttribute", OUT, binary_version, kernel) == 90
    wishes = [(dynamic_shared, 227 << 10), (dynamic_shared, 228 << 10), (threads, 1)]
    assert [program.code("cuFuncSetAttribute", kernel, *wish) for wish in wishes] == [0, 1, 1]
    assert [program.code("cuFuncSetCacheConfig", kernel, config) for config in (1, 4)] == [0, 1]


@pytest.mark.parametrize(("card", "code"), [("h100", 0), ("b200", 0), ("a100", 801)])
def test_a_tensor_is_described_on_the_cards_that_take_descriptors(bench, card, code):
    program = bench.configure(sim_cards=card).start().use()
    tensor, size, step = program.alloc(1024), (256).to_bytes(8, "little"), (1).to_bytes(4, "little")

    def encode(rank):
        shape = size, bytes(8), size[:4], step
        return program.code("cuTensorMapEncodeTiled", bytes(128), 0, rank, tensor, *shape, *[0] * 4)

    assert (encode(1), encode(6)) == (code, code or 1)
    assert "not simulated" not in program.stderr()
