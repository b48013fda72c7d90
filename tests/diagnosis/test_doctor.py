"""`vramcap doctor`, on simulated machines of several kinds."""

import json

import pytest
from support import GIB, MIB
from support.compile import compile_library, cuda_headers
from support.jobs import FIXTURES


def doctor(bench, *flags, **variables):
    ran = bench.vramcap("doctor", "--json", *flags, env=bench.environment(**variables))
    found = json.loads(ran.stdout)
    assert ran.returncode == (1 if found["problems"] else 0)
    return found


def routes(found):
    return {route["route"]: route["status"] for route in found["routes"]}


def spill(found):
    return {kind["kind"]: kind["largest"] for kind in found["spill"]}


def with_library_in_front(bench, library):
    return {"LD_LIBRARY_PATH": f"{library.parent}:{bench.card_libraries}"}


@pytest.mark.parametrize("wsl", [0, 1])
def test_the_cap_holds_on_every_route(bench, wsl):
    found = doctor(bench.configure(sim_wsl=wsl))
    assert found["problems"] == []
    assert (found["driver"]["wsl"], found["driver"]["simulated"]) == (bool(wsl), True)
    holding = {route for route, status in routes(found).items() if status == "holds"}
    assert set(routes(found)) - holding <= {"runtime", "dlvsym"} and len(holding) >= 10


def test_a_route_that_escapes_is_a_problem(bench):
    # An earlier preload that answers for the driver itself takes linked callers past vramcap.
    disguised = bench.folder / "libother.so"
    disguised.symlink_to(bench.card_libraries / "libcuda.so.1")
    found = doctor(bench, LD_PRELOAD=disguised)
    assert routes(found)["linked"] == "escapes"
    assert any("linked to the driver" in problem for problem in found["problems"])


def test_cards_come_with_what_others_hold_and_a_headroom(bench):
    bench.configure(sim_cards="12GiB,8GiB", sim_desktop="1500MiB", sim_context="300MiB")
    found = doctor(bench, "--headroom", "1GiB", CUDA_VISIBLE_DEVICES="1,0")
    fields = ("index", "total", "others", "suggested_headroom", "shown", "per_process_figure")
    assert [tuple(map(device.get, fields)) for device in found["devices"]] == [
        (1, 8 * GIB, 1500 * MIB, 256 * MIB, 7 * GIB - 1500 * MIB, True),
        (0, 12 * GIB, 1500 * MIB, 256 * MIB, 11 * GIB - 1500 * MIB, True),
    ]


def test_it_says_when_there_is_no_trusted_per_process_figure(bench):
    bench.configure(sim_nvml_pids="none", sim_context="300MiB")
    assert "No trusted per-process figure" in bench.vramcap("doctor").stdout


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, {"plain": 1024, "vmm": 1024, "pool": 1024}),
        ({"sim_pinned": "300MiB"}, {"plain": 256, "vmm": 256, "pool": 256}),
        ({"sim_wsl": 1}, {"plain": 448, "vmm": 0, "pool": 0}),
        ({"sim_pinned": "0"}, {"plain": 0, "vmm": 0, "pool": 0}),
    ],
)
def test_spill_is_found_by_trying(bench, machine, expected):
    found = doctor(bench.configure(**machine), "--spill", "1GiB")
    assert spill(found) == {kind: mib * MIB for kind, mib in expected.items()}


def test_no_more_is_tried_than_the_host_has(bench):
    with open("/proc/meminfo") as memory:
        host_total = int(memory.readline().split()[1]) * 1024
    assert 0 < doctor(bench, "--spill", "100TiB")["spill"][0]["tried_up_to"] < host_total


def test_settings_come_with_their_origins_and_do_not_sway_the_experiments(bench):
    config = bench.folder / ".config/vramcap/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text('advertise = "2MiB"\nspill = "1GiB"\n')
    found = doctor(bench, "--limit", "4MiB", headroom="20GiB", report="report.json")
    origins = {row["name"]: (row["value"], row["origin"]) for row in found["settings"]}
    assert origins["limit"] == ("4MiB", "--limit")
    assert origins["headroom"] == ("20GiB", "VRAMCAP_HEADROOM")
    assert origins["advertise"] == ("2MiB", str(config))
    assert origins["log"] == ("warn", "default")
    assert found["problems"] == [] and not (bench.folder / "report.json").exists()


def test_a_bad_setting_is_a_finding(bench):
    found = doctor(bench, limit="4GG")
    assert "VRAMCAP_LIMIT" in found["problems"][0] and routes(found)["dlsym"] == "holds"


def test_it_reads_the_real_figures_from_under_a_cap(bench):
    found = doctor(bench, preload=True, limit="1GiB")
    assert found["devices"][0]["total"] == 12 * GIB and found["problems"] == []


def test_nvidias_own_limits_are_shown(bench):
    # The simulated NVML goes behind the stand-in, under another soname.
    real = bench.folder / "libnvidia-ml.so.9"
    image = (bench.card_libraries / "libnvidia-ml.so.1").read_bytes()
    real.write_bytes(image.replace(b"libnvidia-ml.so.1", real.name.encode()))
    flags = [f"-DCGROUP_LIMIT={3 * GIB}", *cuda_headers(), "-Wl,--no-as-needed", real]
    flags.append(f"-Wl,-rpath,{bench.folder}")
    nvml = compile_library("libnvidia-ml.so.1", FIXTURES / "odd_driver.c", *flags)
    variables = with_library_in_front(bench, nvml) | {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=2G"}
    found = doctor(bench, **variables)
    assert (found["devices"][0]["cgroup_limit"], found["mps_limit"]) == (3 * GIB, "0=2G")


@pytest.mark.parametrize(("flaw", "timeout"), [("CRASH", "60s"), ("HANG", "200ms")])
def test_a_driver_that_crashes_or_hangs_is_a_finding(bench, flaw, timeout):
    driver = compile_library("libcuda.so.1", FIXTURES / "odd_driver.c", f"-D{flaw}")
    found = doctor(bench, "--timeout", timeout, **with_library_in_front(bench, driver))
    assert {"CRASH": "it crashed", "HANG": "it hung"}[flaw] in found["problems"][0]


def test_what_an_old_driver_lacks_is_a_finding(bench):
    driver = compile_library("libcuda.so.1", FIXTURES / "odd_driver.c", "-DONLY_INIT")
    found = doctor(bench, **with_library_in_front(bench, driver))
    assert found["problems"] == ["No usable GPU: the driver has no cuDriverGetVersion"]


def test_a_driver_without_the_newer_functions_is_still_examined(bench):
    image = (bench.card_libraries / "libcuda.so.1").read_bytes()
    for newer in b"cuGetProcAddress_v2", b"cuDeviceGetUuid_v2":
        image = image.replace(newer + b"\0", newer[:-2] + b"xx\0")
    (bench.folder / "libcuda.so.1").write_bytes(image)
    found = doctor(bench, **with_library_in_front(bench, bench.folder / "libcuda.so.1"))
    assert found["problems"] == []
    assert found["devices"][0]["uuid"] == doctor(bench)["devices"][0]["uuid"]
    assert routes(found)["get_proc_address_v2"] == "not_tried"
    assert routes(found)["get_proc_address"] == "holds"


def test_a_driver_that_does_not_load_is_a_finding(bench):
    (bench.folder / "libcuda.so.1").write_text("not a library")
    found = doctor(bench, **with_library_in_front(bench, bench.folder / "libcuda.so.1"))
    assert found["problems"][0].startswith("No usable GPU: NVIDIA's driver cannot be loaded")


def test_a_stub_under_the_linkers_name_is_not_taken_for_the_driver(bench):
    stub = compile_library("libcuda.so", FIXTURES / "odd_driver.c", "-DCRASH")
    assert doctor(bench, **with_library_in_front(bench, stub))["problems"] == []


def test_with_no_gpu_it_says_so_plainly(bench):
    ran = bench.vramcap("doctor", env=bench.environment(CUDA_VISIBLE_DEVICES="-1"))
    assert ran.returncode == 1 and "No usable GPU: the driver finds no device" in ran.stdout


def test_simulate_needs_no_driver(bench):
    ran = bench.vramcap("doctor", "--simulate", "6GiB", env=bench.base)
    assert ran.returncode == 0 and "6 GiB" in ran.stdout and "simulated card" in ran.stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--group nb --limit 8GiB",
        "--group nb/alice",
        "--group living --limit 8GiB --headroom 10GiB",
        "--group living/a",
    ],
)
def test_the_limit_and_the_warnings_are_those_of_run(bench, flags):
    (bench.folder / "own.toml").write_text('[group.nb]\nlimit = "4GiB"')
    bench.capped(group="living", limit="3GiB").alloc(GIB)
    flags = ["--config", bench.folder / "own.toml", "--spill", "off", *flags.split()]
    found = doctor(bench, *flags)
    program = bench.under_run(*flags)
    assert found["devices"][0]["shown"] == program.info()[1]
    assert [f"vramcap: {it}" for it in found["warnings"]] == program.stderr().splitlines()


def test_a_limit_for_a_card_that_is_not_there_is_a_problem(bench):
    bench.configure(sim_cards="12GiB,8GiB")
    said = bench.vramcap("doctor", "--limit", "3=4GiB", "--spill", "off")
    assert said.returncode == 1 and "The cap holds" not in said.stdout
    assert "limit names device 3, and there is none such" in said.stdout
    hidden = doctor(bench, "--limit", "0=4GiB,1=4GiB", "--spill", "off", CUDA_VISIBLE_DEVICES="0")
    assert hidden["warnings"] == hidden["problems"] == []


@pytest.mark.parametrize(
    ("overhead", "charge"), [("auto", "up to 320 MiB for its launches"), ("400MiB", "400MiB")]
)
def test_it_says_what_a_context_is_charged_on_wsl(bench, overhead, charge):
    flags = "--simulate", "rtx5070-wsl", "--overhead", overhead, "--spill", "off"
    said = bench.vramcap("doctor", *flags, env=bench.base).stdout
    assert f"is charged {charge}" in said and "uncharged" not in said
