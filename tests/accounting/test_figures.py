"""What a program is shown, and what it is then given."""

import struct

import pytest
from support import GIB, MIB, OUT_OF_MEMORY
from support.cards import WSL, fill
from support.program import OUT, allocation_properties

CARD, DESKTOP = 12_227 * MIB, 1500 * MIB


@pytest.fixture
def desktop(bench):
    return bench.configure(sim_cards=CARD, sim_desktop=DESKTOP)


def nvml_figures(program, index=0):
    """(free, total) by both versions of NVML's call, which must agree."""
    program.ok("nvmlInit_v2")
    device = program.ok("nvmlDeviceGetHandleByIndex_v2", index, OUT)
    v1 = program.ok("nvmlDeviceGetMemoryInfo", device, bytes(24))
    v2 = program.ok("nvmlDeviceGetMemoryInfo_v2", device, struct.pack("<I36x", 0x02000028))
    total, free, used = struct.unpack("<3Q", v1)
    assert struct.unpack("<8x4Q", v2) == (total, 0, free, used)
    assert used == total - free
    return free, total


@pytest.mark.parametrize(
    ("settings", "total", "most"),
    [
        ({"limit": "4GiB"}, 4 * GIB, 4 * GIB),
        ({"limit": "50%"}, CARD // 2, CARD // 2),
        ({"headroom": "256MiB"}, CARD - DESKTOP - 256 * MIB, CARD - DESKTOP - 256 * MIB),
        ({"limit": "8GiB", "advertise": "6GiB"}, 6 * GIB, 8 * GIB),
        ({"limit": "4GiB", "headroom": "1GiB"}, 4 * GIB, 4 * GIB),
    ],
)
def test_driver_and_nvml_show_alike_and_the_most_is_granted(desktop, settings, total, most):
    program = desktop.capped(**settings)
    assert program.ok("cuDeviceTotalMem_v2", OUT, 0) == total
    program.alloc(GIB)
    assert program.info() == nvml_figures(program) == (total - GIB, total)
    most -= most % (2 * MIB)
    program.alloc(most - GIB)
    assert program.try_alloc(2 * MIB) == OUT_OF_MEMORY
    assert program.figure("peak") == most


def test_with_no_setting_every_answer_is_the_drivers(desktop):
    watched, bare = desktop.capped(), desktop.start().use()
    watched.alloc(GIB)
    assert watched.info() == bare.info() == (CARD - DESKTOP - GIB, CARD)
    assert watched.try_alloc(CARD) == OUT_OF_MEMORY
    assert watched.stderr().count("\n") == 1 and "no setting is given" in watched.stderr()


def test_the_total_is_right_before_any_context(desktop):
    program = desktop.start(env=desktop.environment(preload=True, headroom="256MiB"))
    program.ok("cuInit", 0)
    assert program.ok("cuDeviceTotalMem_v2", OUT, 0) == CARD - DESKTOP - 256 * MIB


def test_a_neighbour_lowers_free_but_not_the_total(desktop):
    program = desktop.capped(headroom="256MiB")
    free, total = program.info()
    desktop.start().use().alloc(2 * GIB)
    assert program.info() == (free - 2 * GIB, total)
    assert program.try_alloc(free - 2 * GIB + 2 * MIB) == OUT_OF_MEMORY
    program.alloc(free - 2 * GIB - MIB)
    assert "256 MiB of headroom" in program.stderr()


def test_wsl_gets_neither_the_desktops_memory_nor_more_than_the_card(desktop):
    desktop.configure(sim_wsl=1, sim_blind=1)
    desktop.start().use().free(desktop.programs[-1].alloc(CARD + GIB))
    program = desktop.capped(headroom="256MiB")
    assert program.info()[0] == CARD - DESKTOP - 256 * MIB
    assert program.try_alloc(CARD - GIB) == OUT_OF_MEMORY
    assert desktop.capped(limit="100%").try_alloc(CARD + GIB) == OUT_OF_MEMORY


@pytest.mark.parametrize("is_asked_first", [False, True], ids=["in a context", "before one"])
@pytest.mark.parametrize("fault", [{"sim_nvml_misses": "600MiB"}, {"sim_blind": 1}], ids=str)
def test_on_wsl_the_total_that_is_shown_can_be_had(bench, fault, is_asked_first):
    WSL.set_up(bench, sim_desktop="1200MiB", **fault)
    program = bench.start(env=bench.environment(preload=True, headroom="256MiB"))
    total = (12_226 - 1200 - 256) * MIB
    if is_asked_first:
        program.ok("cuInit", 0)
        assert program.ok("cuDeviceTotalMem_v2", OUT, 0) == total
        assert program.figure("used") == 0
    assert program.use().info() == nvml_figures(program) == (total - WSL.context, total)
    assert fill(program, 2 * MIB) == total - WSL.context


@pytest.mark.parametrize("context", [0, 300 * MIB])
def test_the_cap_holds_with_no_nvml(desktop, tmp_path, context):
    only_cuda = tmp_path / "lib"
    only_cuda.mkdir()
    (only_cuda / "libcuda.so.1").symlink_to(desktop.card_libraries / "libcuda.so.1")
    desktop.configure(sim_context=context)
    program = desktop.capped(limit="4GiB", LD_LIBRARY_PATH=only_cuda)
    assert program.info() == (4 * GIB - context, 4 * GIB)
    assert program.try_alloc(4 * GIB - context + 2 * MIB) == OUT_OF_MEMORY
    program.alloc(4 * GIB - context)


@pytest.mark.parametrize("limit", ["0=8GiB,1=2GiB", "8GiB,1=2GiB", "8GiB,{uuid}=2GiB"])
def test_an_index_is_nvidia_smis_whatever_cuda_is_shown(bench, limit):
    bench.configure(sim_cards="12GiB,12GiB")
    bench.judge.ok("nvmlInit_v2")
    device = bench.judge.ok("nvmlDeviceGetHandleByIndex_v2", 1, OUT)
    uuid = bench.judge.ok("nvmlDeviceGetUUID", device, bytes(96), 96).rstrip(b"\0").decode()
    program = bench.capped(limit=limit.format(uuid=uuid), CUDA_VISIBLE_DEVICES="1,0")
    assert [program.ok("cuDeviceTotalMem_v2", OUT, n) for n in (0, 1)] == [2 * GIB, 8 * GIB]
    program.create(4 * GIB, device=1)
    assert program.code("cuMemCreate", OUT, 4 * GIB, allocation_properties(0), 0) == OUT_OF_MEMORY
    assert nvml_figures(program, 0) == (4 * GIB, 8 * GIB)
    assert (program.figure("used", 0), program.figure("used", 1)) == (4 * GIB, 0)
