"""What is charged is what the card holds: blocks, arrays, handles, and what ends with a context."""

import struct

import pytest
from support import GIB, KIB, MIB, OUT_OF_MEMORY
from support.program import HOST_NUMA, OUT, allocation_properties, array_shape

LIMIT = GIB
pages = pytest.mark.parametrize("page", [2 * MIB, 512 * KIB])


@pytest.fixture
def program(bench):
    # A fixed overhead keeps NVML's figure from covering for a wrong charge.
    return bench.configure(overhead=0).capped(limit=LIMIT)


def agreed(program):
    assert program.used() == program.figure("process")
    return program.used()


ALLOCATORS = {
    "plain": lambda size: ("cuMemAlloc_v2", OUT, size),
    "pitched": lambda size: ("cuMemAllocPitch_v2", OUT, OUT, 1000, size // 1024, 4),
    "managed": lambda size: ("cuMemAllocManaged", OUT, size, 1),
    "handle": lambda size: ("cuMemCreate", OUT, size, allocation_properties(), 0),
    "async": lambda size: ("cuMemAllocAsync", OUT, size, 0),
    "per-thread async": lambda size: ("cuMemAllocAsync_ptsz", OUT, size, 0),
    "array": lambda size: ("cuArray3DCreate_v2", OUT, array_shape(4096, size // 65536)),
    "mipmap": lambda size: ("cuMipmappedArrayCreate", OUT, array_shape(4096, size // 65536), 1),
}


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_every_allocator_is_held_to_the_limit(program, allocator):
    request = ALLOCATORS[allocator]
    program.ok(*request(LIMIT // 2))
    assert program.code(*request(LIMIT // 2 + 2 * MIB)) == OUT_OF_MEMORY
    program.ok(*request(LIMIT // 2))
    assert agreed(program) == program.figure("peak") == LIMIT


def test_the_legacy_abi_is_held_too(program):
    pointer = program.ok("cuMemAlloc", OUT, 64 * MIB)
    assert program.call("cuMemGetInfo", OUT, OUT) == (0, LIMIT - 64 * MIB, LIMIT)
    assert program.code("cuMemAlloc", OUT, LIMIT) == OUT_OF_MEMORY
    program.ok("cuMemFree", pointer)
    assert agreed(program) == 0


@pages
def test_small_blocks_share_pages(bench, page):
    program = bench.configure(sim_page=page, overhead=0).capped(limit=LIMIT)
    program.python("""
driver, pointers = cuda(""), [ctypes.c_uint64() for _ in range(100_000)]
assert not any(driver.cuMemAlloc_v2(ctypes.byref(p), ctypes.c_size_t(512)) for p in pointers)
""")
    assert 48 * MIB < agreed(program) <= 50 * MIB
    program.python("assert not any(map(driver.cuMemFree_v2, pointers[::2]))")
    assert agreed(program) > 48 * MIB
    program.python("assert not any(map(driver.cuMemFree_v2, pointers[1::2]))")
    assert agreed(program) == 0


@pages
def test_at_the_ceiling_a_small_block_still_fits_in_its_page(bench, page):
    program = bench.configure(sim_page=page, overhead=0).capped(limit=LIMIT)
    program.alloc(page // 2)
    program.alloc(LIMIT - 2 * page + 1)
    program.alloc(page // 2)
    assert program.try_alloc(1) == OUT_OF_MEMORY
    assert agreed(program) == program.figure("peak") == LIMIT


def test_arrays_and_mipmaps_cost_what_the_driver_takes(program):
    small = [program.ok("cuArray3DCreate_v2", OUT, array_shape(33, 17)) for _ in range(100)]
    mipmap = program.ok("cuMipmappedArrayCreate", OUT, array_shape(3001, 1999), 8)
    program.ok("cuArray3DCreate_v2", OUT, array_shape(16384, 16384, flags=0x40))
    assert 100 * MIB < agreed(program) < 150 * MIB
    program.ok("cuMipmappedArrayDestroy", mipmap)
    for array in small:
        program.ok("cuArrayDestroy", array)
    assert agreed(program) == 0


def test_a_driver_with_no_deferred_arrays_gets_an_estimate(program):
    program.code("vramcapSimFail", "cuArrayGetMemoryRequirements", 0, 99, 801)
    program.ok("cuArray3DCreate_v2", OUT, array_shape(4096, 4096))
    assert agreed(program) == 256 * MIB


def test_managed_memory_can_be_ignored(bench):
    program = bench.capped(limit=LIMIT, managed="ignore")
    pointer = program.ok("cuMemAllocManaged", OUT, 2 * LIMIT, 1)
    program.alloc(LIMIT)
    program.free(pointer)
    assert program.try_alloc(2 * MIB) == OUT_OF_MEMORY


@pytest.mark.parametrize("call", ["cuMemAlloc_v2", "cuMemFree_v2"])
def test_a_failure_in_the_driver_changes_nothing(program, call):
    pointer = program.alloc(64 * MIB)
    program.code("vramcapSimFail", call, 0, 1, 999)
    arguments = [pointer] if "Free" in call else [OUT, 64 * MIB]
    assert program.code(call, *arguments) == 999
    assert agreed(program) == 64 * MIB
    program.free(pointer)
    assert agreed(program) == 0


def test_handles_released_after_mapping_end_with_one_unmap(program):
    address = program.reserve(1024 * GIB)
    for index in range(8):
        handle = program.create(LIMIT // 8)
        program.map(address + index * LIMIT // 8, LIMIT // 8, handle)
        program.ok("cuMemRelease", handle)
    assert agreed(program) == LIMIT
    program.ok("cuMemUnmap", address, LIMIT)
    assert agreed(program) == 0


def test_a_handle_lives_until_its_last_reference_and_mapping(program):
    size, address = 64 * MIB, program.reserve(GIB)
    handle = program.create(size)
    program.map(address, size, handle)
    program.map(address + size, size, handle)
    program.ok("cuMemRelease", handle)
    again = program.ok("cuMemRetainAllocationHandle", OUT, address + size + 5)
    assert program.code("cuMemUnmap", address, size // 2) != 0
    for step in (("cuMemUnmap", address, size), ("cuMemUnmap", address + size, size)):
        program.ok(*step)
        assert agreed(program) == size
    program.ok("cuMemRelease", again)
    assert agreed(program) == 0


def test_a_sparse_array_keeps_its_tiles(program):
    array = program.ok("cuArray3DCreate_v2", OUT, array_shape(2048, 2048, flags=0x80))
    tile_pool = struct.pack("<iiii8xxxH4x", 1, 0, 1, 0, 1)
    handle = program.ok("cuMemCreate", OUT, 64 * MIB, tile_pool, 0)
    program.ok(
        "cuMemMapArrayAsync", struct.pack("<8xQ40xiiQQI12x", array, 1, 0, handle, 0, 1), 1, 0
    )
    program.ok("cuMemRelease", handle)
    assert agreed(program) == 64 * MIB
    program.ok("cuArrayDestroy", array)
    assert agreed(program) == 0


def test_host_handles_and_misshapen_ones_are_the_drivers_business(program):
    program.create(2 * LIMIT, location=HOST_NUMA)
    assert program.code("cuMemCreate", OUT, 2 * LIMIT + 1, allocation_properties(), 0) == 1
    assert agreed(program) == 0


def test_the_exporter_pays(bench, program):
    handle = program.create(64 * MIB, handle_types=1)
    descriptor = program.ok("cuMemExportToShareableHandle", OUT, handle, 1, 0)
    imported = program.ok("cuMemImportFromShareableHandle", OUT, descriptor, 1)
    assert agreed(program) == 64 * MIB
    program.ok("cuMemRelease", imported)
    assert agreed(program) == 64 * MIB

    shared = program.ok("cuIpcGetMemHandle", bytes(64), program.alloc(128 * MIB))
    importer = bench.capped(limit="64MiB")
    importer.python(f"""
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_uint8 * 64)]
pointer, handle = ctypes.c_uint64(), Handle.from_buffer_copy({shared!r})
assert cuda("").cuIpcOpenMemHandle_v2(ctypes.byref(pointer), handle, 1) == 0
""")
    assert (importer.used(), agreed(program)) == (0, 192 * MIB)


def fill_context(program):
    """Returns how much of it outlives the context."""
    for allocator in ("plain", "pitched", "managed", "array", "mipmap", "handle", "async"):
        program.ok(*ALLOCATORS[allocator](64 * MIB))
    program.alloc(512)
    return 128 * MIB


@pytest.mark.parametrize("end", ["cuCtxDestroy", "cuCtxDestroy_v2", "cuCtxDetach"])
def test_a_contexts_blocks_end_with_it(program, end):
    program.alloc(32 * MIB)
    for round_number in (1, 2):
        context = program.ok("cuCtxCreate_v2", OUT, 0, 0)
        survives = fill_context(program)
        program.ok(end, context)
        assert agreed(program) == 32 * MIB + round_number * survives


@pytest.mark.parametrize("suffix", ["", "_v2"])
@pytest.mark.parametrize("end", ["Reset", "Release"])
def test_the_primary_context_ends_at_a_reset_or_its_last_release(program, end, suffix):
    survives = fill_context(program)
    before = agreed(program)
    program.use().ok(f"cuDevicePrimaryCtxRelease{suffix}", 0)
    assert agreed(program) == before
    program.ok(f"cuDevicePrimaryCtx{end}{suffix}", 0)
    assert agreed(program.use()) == survives


def test_a_million_rounds_leave_no_drift_and_no_growth(program):
    program.python("""
driver, pointer = cuda(""), ctypes.c_uint64()
def rounds(count):
    for index in range(count):
        size = ctypes.c_size_t((512, 70_000, 3 << 20)[index % 3])
        assert not (driver.cuMemAlloc_v2(ctypes.byref(pointer), size) or driver.cuMemFree_v2(pointer))
    return int(open("/proc/self/statm").read().split()[1]) * 4096
""")
    resident = program.python("result = rounds(10_000)")
    assert program.python("result = rounds(1_000_000)") - resident < 48 * KIB
    assert agreed(program) == 0
    program.alloc(LIMIT)
