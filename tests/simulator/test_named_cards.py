"""Cards that are asked for by name: `--simulate h100`."""

import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import GIB, MIB, VRAMCAP, wait_until
from support.calls import Calls
from support.clients import FIXTURES, llama, pytorch
from support.program import OUT

# The name, the compute capability, and NVML's total in MiB.
CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 81559),
    "h200": ("NVIDIA H200", (9, 0), 143771),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 81920),
    "l4": ("NVIDIA L4", (8, 9), 23034),
    "rtx4090": ("NVIDIA GeForce RTX 4090", (8, 9), 24564),
    "rtx3060": ("NVIDIA GeForce RTX 3060", (8, 6), 12288),
    "b200": ("NVIDIA B200", (10, 0), 183359),
    "a100-40": ("NVIDIA A100-SXM4-40GB", (8, 0), 40960),
    "l40s": ("NVIDIA L40S", (8, 9), 46068),
    "a10g": ("NVIDIA A10G", (8, 6), 23028),
    "t4": ("Tesla T4", (7, 5), 15360),
    "rtx5090": ("NVIDIA GeForce RTX 5090", (12, 0), 32607),
    "rtx3090": ("NVIDIA GeForce RTX 3090", (8, 6), 24576),
    "rtx5070-wsl": ("NVIDIA GeForce RTX 5070", (12, 0), 12227),
}
SHARED_UUID = b"\xa0vramcap-sim-gpu"


def text(buffer):
    return buffer.rstrip(b"\0").decode()


def nvml_device(program, index):
    program.ok("nvmlInit_v2")
    return program.ok("nvmlDeviceGetHandleByIndex_v2", index, OUT)


def nvml_total(program, index=0):
    memory = program.ok("nvmlDeviceGetMemoryInfo", nvml_device(program, index), bytes(24))
    return struct.unpack("3Q", memory)[0]


def costs(program, card=0):
    """What the card counts for a context, and for its first launch."""
    context = program.use(card).figure("used", card)
    module = program.ok("cuModuleLoadData", OUT, "any image")
    kernel = program.ok("cuModuleGetFunction", OUT, module, "any name")
    for _ in range(2):
        program.ok("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    return context, program.figure("used", card) - context


def simulated(bench, cards, **variables):
    command = VRAMCAP, "run", "--simulate", cards, "--"
    return bench.start(*command, env=bench.environment(**variables))


@pytest.mark.parametrize("card", CARDS)
def test_a_named_card_has_its_identity_and_its_costs(bench, card):
    name, capability, total = CARDS[card]
    program = bench.configure(sim_cards=card).start()
    context, first_launch = costs(program)
    assert 100 * MIB <= context < GIB and context % (2 * MIB) == 0 and first_launch > 0
    assert text(program.ok("cuDeviceGetName", bytes(96), 96, 0)) == name
    assert text(program.ok("nvmlDeviceGetName", nvml_device(program, 0), bytes(96), 96)) == name
    assert tuple(program.ok("cuDeviceGetAttribute", OUT, it, 0) for it in (75, 76)) == capability
    assert nvml_total(program) == total * MIB
    assert 0 < total * MIB - program.info()[1] < GIB
    assert (program.figure("desktop") > 0) == card.endswith("-wsl")


def test_names_mix_with_sizes_and_each_card_has_its_own_costs(bench):
    program = simulated(bench, "H100, 8GiB,l4")
    assert [nvml_total(program, card) // MIB for card in range(3)] == [81559, 8192 + 256, 23034]
    assert [costs(program, card) for card in range(3)] == [
        (520 * MIB, 96 * MIB),
        (0, 0),
        (200 * MIB, 48 * MIB),
    ]


def test_a_variable_overrides_the_name(bench):
    variables = {"sim_context": 0, "sim_first_launch": 10 * MIB, "sim_reserve": GIB}
    program = simulated(bench, "rtx5070-wsl", sim_desktop=0, sim_wsl=0, **variables)
    assert costs(program) == (0, 10 * MIB)
    assert program.info() == (12216 * MIB, 12226 * MIB)
    assert nvml_total(program) == 12226 * MIB + GIB
    assert program.try_alloc(13 * GIB) == 2
    assert "libcuda.so.1.1" not in program.python("result = open('/proc/self/maps').read()")


def test_the_wsl_card_gets_the_thin_loader_and_oversubscribes(bench):
    program = simulated(bench, "rtx5070-wsl").use()
    assert "libcuda.so.1.1" in program.python("result = open('/proc/self/maps').read()")
    assert program.try_alloc(13 * GIB) == 0


@pytest.mark.parametrize(
    ("cards", "said"),
    [("h1000", ", ".join(CARDS)), ("rtx5070-wsl,8GiB", "cannot be mixed")],
)
def test_bad_cards_are_explained_by_the_command_and_by_the_driver(bench, cards, said):
    ran = bench.vramcap("run", "--simulate", cards, "--", "true")
    assert ran.returncode != 0 and said in " ".join(ran.stderr.split())
    program = bench.start(env=bench.environment(sim_cards=cards))
    assert program.code("cuInit", 0) == 100 and said in program.stderr()


def test_runs_see_one_uuid_only_where_they_share_the_card(bench):
    def uuid(**variables):
        program = simulated(bench, "l4", **variables).use()
        found = program.ok("cuDeviceGetUuid_v2", bytes(16), 0)
        spelled = text(program.ok("nvmlDeviceGetUUID", nvml_device(program, 0), bytes(96), 96))
        assert spelled.removeprefix("GPU-").replace("-", "") == found.hex()
        return found

    shared, first, second = uuid(), uuid(sim_dir=""), uuid(sim_dir="")
    assert shared == uuid() and len({shared, first, second}) == 3
    assert shared[:12] == first[:12] == second[:12] == SHARED_UUID[:12]


def test_doctor_finds_no_problem_on_a_private_named_card(bench):
    ran = bench.vramcap("doctor", "--json", "--simulate", "l4", env=bench.environment(sim_dir=""))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert json.loads(ran.stdout)["devices"][0]["name"] == "NVIDIA L4"


@pytest.mark.clients
def test_pytorch_trains_on_every_compute_capability(bench):
    """In one process, since it starts slowly. The tests on a bare size have 8.9."""
    cards = ["rtx5070-wsl", "h100", "rtx3060", "a100"]
    torch = pytorch(bench, "--simulate", ",".join(cards), "--limit", "4GiB", sim_wsl=0)
    torch.python(f"import runpy; train = runpy.run_path({str(FIXTURES / 'train.py')!r})['train']")
    for index, card in enumerate(cards):
        torch.python(f"torch.cuda.set_device({index}); optimizer = train()")
        assert tuple(torch.value("torch.cuda.get_device_capability()")) == CARDS[card][1]
        assert torch.value("list({int(s['step']) for s in optimizer.state.values()})") == [3]
        assert 0 < torch.figure("overhead", index) < torch.figure("peak", index) <= 4 * GIB
    assert "vramcap-sim" not in torch.stderr() and torch.finish() == 0


@pytest.mark.clients
@pytest.mark.parametrize("card", ["h100", "a100", "rtx3060", "rtx5070-wsl"])
def test_llama_cpp_generates_on_every_compute_capability(bench, card):
    bench.configure(sim_cards=card)
    ran = llama(bench, "--simulate", card, "--limit", "3GiB")
    assert ran.returncode == 0 and "vramcap-sim" not in ran.stderr, ran.stderr
    assert "compute capability {}.{}".format(*CARDS[card][1]) in ran.stderr
    assert "offloaded 17/17 layers to GPU" in ran.stderr
    assert GIB < bench.judge.figure("peak") <= 3 * GIB


def list_processes(program, device):
    program.ok("nvmlDeviceGetComputeRunningProcesses_v2", device, b"\x08\0\0\0", bytes(8 * 24))


def test_every_call_is_logged_with_its_process_and_its_card(bench):
    calls = Calls.on(bench.configure(sim_cards="l4,l4"))
    first, second = bench.start().use(), bench.start()
    first.free(first.alloc(MIB))
    list_processes(second, nvml_device(second, 1))
    assert [call.function for call in calls.all(pid=first.pid())] == [
        "cuInit",
        "cuDevicePrimaryCtxRetain",
        "cuCtxSetCurrent",
        "cuMemAlloc_v2",
        "cuMemFree_v2",
    ]
    assert [(call.function, call.card) for call in calls.all(pid=second.pid())] == [
        ("nvmlInit_v2", None),
        ("nvmlDeviceGetHandleByIndex_v2", None),
        ("nvmlDeviceGetComputeRunningProcesses_v2", 1),
    ]
    assert (calls.lists(card=0), calls.lists(card=1)) == (0, 1)


def test_at_the_published_times_lists_take_turns_over_all_cards(bench):
    """A lower bound, which no load on the machine can break."""
    bench.configure(sim_cards="l4,l4", sim_times="published")
    programs = [bench.start() for _ in range(2)]
    devices = [nvml_device(program, card) for card, program in enumerate(programs)]
    started = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda *it: [list_processes(*it) for _ in range(50)], programs, devices))
    assert time.monotonic() - started >= 100 * 0.0045


def test_on_wsl_nvml_can_miss_a_part_of_the_desktop(bench):
    bench.configure(sim_cards="rtx5070-wsl", sim_desktop="1200MiB", sim_nvml_misses="600MiB")
    program = bench.start().use()
    memory = program.ok("nvmlDeviceGetMemoryInfo", nvml_device(program, 0), bytes(24))
    assert program.info()[0] == (12_226 - 1200 - 300) * MIB
    assert struct.unpack("3Q", memory)[1] == (12_226 - 600 - 300) * MIB


@pytest.mark.parametrize(
    ("order", "visible", "first"),
    [
        ("", "0,1", "h100"),
        ("", "1", "l4"),
        ("PCI_BUS_ID", "0,1", "l4"),
        ("PCI_BUS_ID", "1", "h100"),
    ],
)
def test_cuda_numbers_the_fastest_card_first_unless_told_otherwise(bench, order, visible, first):
    bench.configure(sim_cards="l4,h100", CUDA_DEVICE_ORDER=order, CUDA_VISIBLE_DEVICES=visible)
    assert text(bench.start().use().ok("cuDeviceGetName", bytes(96), 96, 0)) == CARDS[first][0]


def test_nvml_hangs_while_a_file_exists(bench):
    flag = bench.folder / "hang"
    calls = Calls.on(bench.configure(sim_nvml_hangs_while=flag))
    program = bench.start()
    flag.touch()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(nvml_total, program)
        wchan = Path(f"/proc/{program.process.pid}/wchan")
        wait_until(lambda: calls.all(card=0) and "nanosleep" in wchan.read_text())
        assert not asking.done()
        flag.unlink()
        assert asking.result() > 0
