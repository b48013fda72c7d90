"""scripts/gpu-check on the simulated card, and the records that pin the simulated driver."""

import getpass
import json
import shutil
import socket
import subprocess
import sys

import pytest
from conformance import privacy
from conformance.checks import tensorrt
from support import DEPS, EXAMPLES, GIB, MIB, ROOT, VRAMCAP
from support.clients import PYTORCH
from support.compile import FIXTURES, compile_program, cuda_headers, link_driver

SUITE = ROOT / "tests/conformance"
RECORDS = sorted((SUITE / "records").glob("*.json"))
SIMULATED_RECORD = SUITE / "records/simulated.json"
RUNTIME_PROGRAM = SUITE / "checks/runtime.cu"
CHECKS = ["route", "limit", "spill", "replay", "framework"]


def gpu_check(bench, *arguments, vramcap=VRAMCAP, root=ROOT, python=sys.executable):
    """With the base environment, so the simulated card is there only if the suite brings it."""
    programs = ["--vramcap", vramcap, "--replay", EXAMPLES / "replay"]
    environment = bench.base | {"PYTHON": str(python)}
    return bench.execute(root / "scripts/gpu-check", *programs, *arguments, env=environment)


def written(bench):
    return json.loads((bench.folder / "gpu-check.json").read_text())


def statuses(bench):
    return {name: entry["status"] for name, entry in written(bench)["results"].items()}


def script(bench, name, body):
    path = bench.folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_the_whole_suite_passes_on_the_simulated_card(bench):
    run = gpu_check(bench.configure(limit="1MiB"), "--simulate")
    assert run.returncode == 0, run.stdout + run.stderr
    assert written(bench)["source"] == "the simulated card, not a GPU"
    assert written(bench)["card"]["name"] == "NVIDIA GeForce RTX 3060"
    assert list(statuses(bench)) == gpu_check(bench, "--list").stdout.split()
    for name, status in statuses(bench).items():
        needs_more = name.startswith(
            ("framework", "runtime", "cost/pytorch", "tensorrt", "forecast", "published", "unified")
        )
        assert (status == "skipped") == needs_more, name
    calls = written(bench)["results"]["cost/driver-calls"]["figures"]
    assert {"allocate and free", "cuMemGetInfo", "launch"} <= calls.keys()
    assert all(
        call[side]["median ns"] > 0 for call in calls.values() for side in ("with", "without")
    )


@pytest.mark.parametrize(
    "card",
    [
        {"sim_cards": "rtx5070-wsl"},
        {"sim_page": "4MiB", "sim_chunk": "8MiB", "sim_nvml_pids": "shifted"},
    ],
    ids=["wsl", "other-steps"],
)
def test_the_checks_pass_on_other_simulated_cards(bench, card):
    run = gpu_check(bench.configure(**card), "--simulate", *CHECKS)
    assert run.returncode == 0, run.stdout + run.stderr


def enforcing_nothing(bench):
    return script(
        bench,
        "uncapped",
        f'case "$*" in *--simulate*|--version|doctor*) exec "{VRAMCAP}" "$@";; esac\n'
        'while [ "$1" != -- ]; do shift; done; shift; exec "$@"',
    )


def test_on_an_integrated_card_only_what_cannot_fill_the_machine_runs(bench):
    run = gpu_check(bench, "--simulate", "spark")
    assert run.returncode == 0, run.stdout + run.stderr
    ran = {name for name, status in statuses(bench).items() if status == "passed"}
    assert set(gpu_check(bench, "--list", "unified").stdout.split()) < ran
    assert {"route/doctor", "limit/pooled"} < ran
    assert statuses(bench)["driver/running-out"] == statuses(bench)["spill/slowdown"] == "skipped"


def test_the_checks_of_an_integrated_card_fail_when_nothing_is_enforced(bench):
    cases = "unified/limit-pinned", "unified/headroom"
    gpu_check(bench, "--simulate", "spark", *cases, vramcap=enforcing_nothing(bench))
    assert statuses(bench) == dict.fromkeys(cases, "failed")


def test_every_check_fails_when_nothing_is_enforced(bench):
    run = gpu_check(bench, "--dry-run", *CHECKS, vramcap=enforcing_nothing(bench))
    assert run.returncode == 1
    results = {name: status for name, status in statuses(bench).items() if "pytorch" not in name}
    assert results.pop("framework/vllm") == "skipped"
    del results["route/doctor"]  # It sets up its own preload.
    assert set(results.values()) == {"failed"}, results


@pytest.mark.clients
def test_the_pytorch_cases_pass_with_real_pytorch(bench):
    run = gpu_check(bench, "--simulate", "framework/pytorch", "cost/pytorch", python=PYTORCH)
    assert run.returncode == 0, run.stdout + run.stderr
    assert list(statuses(bench).values()) == ["passed"] * 5 + ["measured"]


@pytest.mark.clients
def test_a_pytorch_case_fails_when_nothing_is_enforced(bench):
    case, uncapped = "framework/pytorch-default", enforcing_nothing(bench)
    run = gpu_check(bench, "--simulate", case, vramcap=uncapped, python=PYTORCH)
    assert run.returncode == 1 and "over the limit" in run.stdout


@pytest.mark.clients
@pytest.mark.timeout(900)
def test_the_vllm_case_passes_with_real_vllm(bench):
    run = gpu_check(bench, "--simulate", "framework/vllm", python=DEPS / "vllm/bin/python")
    assert run.returncode == 0, run.stdout + run.stderr
    assert statuses(bench) == {"framework/vllm": "passed"}


def test_the_experiments_tell_wsl_from_linux(bench):
    cases = ["driver/running-out", "driver/two-free", "driver/free-follows", "driver/first-launch"]
    run = gpu_check(bench.configure(sim_blind=1), "--simulate", "rtx5070-wsl", *cases)
    assert run.returncode == 0, run.stdout + run.stderr
    results = written(bench)["results"]
    facts = {name: list(entry["facts"].values()) for name, entry in results.items()}
    assert facts["driver/running-out"] == ["cuMemCreate gave 2", "cuMemSetAccess gave 600"]
    assert facts["driver/two-free-figures"] == ["higher"]
    assert set(facts["driver/free-follows-processes"]) == {None}
    assert results["driver/first-launch"]["figures"]["first context"]["nvml"] == 64 * MIB


def test_every_cards_number_is_tried(bench):
    assert gpu_check(bench, "--simulate", "a100,h100", "driver/device-numbers").returncode == 0
    entry = written(bench)["results"]["driver/device-numbers"]
    assert (entry["figures"]["cards"], *entry["facts"].values()) == (2, True)


def test_the_dry_run_goes_through_the_frameworks_that_need_a_gpu(bench):
    run = gpu_check(bench, "--dry-run", "framework/jax", "framework/cupy")
    assert run.returncode == 0, run.stdout + run.stderr
    assert list(statuses(bench).values()) == ["dry run"] * 2


@pytest.mark.parametrize(
    ("api", "asks_for_vmm", "grows"),
    [("8.6", "no", "in one piece"), ("10.0", "yes", "matrix by matrix")],
)
def test_the_tensorrt_case_runs_with_each_api(bench, api, asks_for_vmm, grows):
    run = gpu_check(bench.configure(STAND_IN_TENSORRT=api), "--dry-run", "tensorrt")
    assert run.returncode == 0, run.stdout + run.stderr
    # What the stand-in does, and nothing about TensorRT.
    entry = written(bench)["results"]["tensorrt/build"]
    assert entry["status"] == "dry run"
    assert entry["answers"] == {
        "its size follows": "the model",
        "its weights' buffer grows": grows,
        "asks when free is low": {"no setting": "yes", "headroom": "yes", "spill": "yes"},
        "asks before it uses virtual memory": asks_for_vmm,
    }
    beside = entry["figures"]["beside a neighbour"]
    built = {model: [run["built"] for run in runs.values()] for model, runs in beside.items()}
    assert built == {"small model": [True] * 3, "large model": [False, False, True]}


def test_the_tensorrt_case_can_give_its_other_answers():
    def run(peak, refused=0):
        nothing = {"refusals": 0, "spilled_peak": 0, "built": False}
        return nothing | {"peak": peak, "largest_refused": refused}

    assert tensorrt.what_it_follows(run(8 * GIB), run(GIB, 4 * GIB), run(8 * GIB)) == "the card"
    assert tensorrt.what_it_follows(run(GIB), run(GIB), run(GIB)) == "neither"
    assert tensorrt.whether_it_asks(run(GIB)) == "no"
    for handles, answer in [({16 * MIB: 64}, "in other steps"), ({}, "not in virtual memory")]:
        assert tensorrt.how_it_grows({"constants": GIB, "handles by size": handles}) == answer
    without, using = (run(GIB) | {"virtual memory": used} for used in (False, True))
    assert tensorrt.whether_it_asks_for_vmm(without, without) == "it used none anyway"
    assert tensorrt.whether_it_asks_for_vmm(using, without) == "yes, and then it fails"


def test_a_named_cards_row_is_measured(bench):
    run = gpu_check(bench, "--simulate", "rtx5070-wsl", "card/costs")
    assert run.returncode == 0, run.stdout + run.stderr
    assert written(bench)["results"]["card/costs"]["model"] == {
        "name": "NVIDIA GeForce RTX 5070",
        "compute_capability": [12, 0],
        "wsl": True,
        "cuda_total": 12226 * MIB,
        "nvml_total": 12227 * MIB,
        "context": 300 * MIB,
        "module": 2 * MIB,
        "first_launch": 64 * MIB,
        "desktop": GIB,
    }


def test_the_record_names_no_user_host_folder_or_uuid(bench):
    home, uuid = bench.folder / "Ada Lovelace", "d0b2b12b-a223-ad5a-6661-e65ffde8f84b"
    said = [
        f"{getpass.getuser()}@{socket.gethostname()}: no room for H100 on GPU-{uuid}",
        f'File "{home}/engines/build.py", line 3',
        "cannot open /mnt/c/Users/Grace Hopper/secret-project or ../babbage/notes.txt",
    ]
    nvcc = script(bench, "nvcc", "cat <<'END'\n{}\nEND\nexit 1".format("\n".join(said)))
    bench.configure(HOME=home, USER="h100")
    run = gpu_check(bench, "--simulate", "h100", "--nvcc", nvcc, "runtime/static", "route/doctor")
    assert run.returncode == 1 and all(line in run.stdout for line in said)
    assert written(bench)["results"]["runtime/static"]["note"].splitlines() == [
        "nvcc: exit status 1: <name>@<name>: no room for <name> on <uuid>",
        'File "<path>/build.py", line 3',
        "cannot open <path> or <path>",
    ]
    assert written(bench)["card"]["name"] == "NVIDIA H100 80GB HBM3"
    text = (bench.folder / "gpu-check.json").read_text()
    assert str(bench.folder) not in text and not privacy.UUID.search(text)


@pytest.mark.parametrize(
    "right, wrong, case",
    [
        ('["bytes_limit"]', '["byte_limit"]', "framework/jax"),
        ("memGetInfo", "memgetInfo", "framework/cupy"),
    ],
)
def test_the_dry_run_catches_a_typo(bench, right, wrong, case):
    copy = bench.folder / "copy"
    for folder in ("tests/conformance", "scripts"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    jobs = copy / "tests/conformance/checks/framework_jobs.py"
    jobs.write_text(jobs.read_text().replace(right, wrong))
    run = gpu_check(bench, "--dry-run", case, root=copy)
    assert run.returncode == 1 and wrong.strip('[]()"').split("=")[0] in run.stdout


def test_the_kernels_assemble(tmp_path):
    for major, chip in ((11, "sm_50"), (12, "sm_90"), (12, "sm_120")):
        ptxas = DEPS / f"cuda-{major}/nvidia/cuda_nvcc/bin/ptxas"
        options = ["-arch", chip, "-o", tmp_path / "kernels.cubin"]
        subprocess.run([ptxas, *options, SUITE / "kernels.ptx"], check=True)


@pytest.mark.parametrize("bypass", [0, 1])
def test_the_runtime_case_notices_an_allocator_that_goes_round_the_cap(bench, bypass):
    sources = [FIXTURES / "conformance/runtime_stand_in.c", "-xc", RUNTIME_PROGRAM]
    program = compile_program(*sources, f"-DBYPASS={bypass}", *cuda_headers(), *link_driver(bench))
    nvcc = script(bench, "nvcc", f'while [ "$1" != -o ]; do shift; done; cp "{program}" "$2"')
    run = gpu_check(bench, "--simulate", "--nvcc", nvcc, "runtime/static")
    assert run.returncode == bypass, run.stdout + run.stderr
    assert ("went round the cap: cudaMallocArray)" if bypass else "dry run") in run.stdout


def test_with_no_gpu_it_says_so(bench):
    run = gpu_check(bench.configure(CUDA_VISIBLE_DEVICES=""))
    assert run.returncode == 2 and "no GPU" in run.stderr
    assert not (bench.folder / "gpu-check.json").exists()


def test_a_simulated_card_is_labelled_so_even_without_the_flag(bench):
    bench.configure(LD_LIBRARY_PATH=bench.card_libraries)
    assert gpu_check(bench, "driver/lookup").returncode == 0
    assert written(bench)["source"] == "the simulated card, not a GPU"


def test_a_child_that_hangs_costs_only_its_own_case(bench):
    nvcc = script(bench, "nvcc", "sleep 600")
    cases = ["runtime/static", "framework/jax"]
    # The children that do not hang have no longer than this either.
    run = gpu_check(bench, "--dry-run", "--nvcc", nvcc, "--timeout", 20, *cases)
    assert run.returncode == 1 and "timed out" in run.stdout
    assert list(statuses(bench).values()) == ["failed", "dry run"]


def test_managed_memory_is_never_oversubscribed(bench):
    program = bench.start()
    assert program.python(
        f"import sys; sys.path.insert(0, {str(SUITE.parent)!r})\n"
        "from conformance.cuda import Cuda\n"
        "card = Cuda()\n"
        "try: card.alloc_managed(card.free_bytes() + 1)\n"
        "except ValueError: result = True"
    )
    assert program.code("vramcapSimCalls", "cuMemAllocManaged") == 0
    callers = [path.name for path in SUITE.rglob("*.py") if "AllocManaged" in path.read_text()]
    assert callers == ["cuda.py"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["nonsense"], "no case starts with 'nonsense'"),
        (["--simulate", "h1000"], "unknown card"),
        (["--vramcap", "missing"], "no program at missing"),
        (["--simulate", "--record", "missing/record.json"], "cannot write the record"),
        (["--compare", "missing.json"], "is not a record"),
        (["--compare", ROOT / "Cargo.toml"], "is not a record"),
    ],
)
def test_bad_input_is_named(bench, arguments, cause):
    run = gpu_check(bench, *arguments)
    assert run.returncode == 2 and cause in run.stderr


def test_a_busy_card_is_refused(bench):
    run = gpu_check(bench.configure(sim_desktop="10GiB"), "--simulate")
    assert run.returncode == 2 and "5120 MiB must be free" in run.stderr


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_each_committed_record_pins_the_simulated_driver(bench, path):
    record = json.loads(path.read_text())
    assert record["card"]["simulated"] == (path == SIMULATED_RECORD)
    assert record["card"]["simulated"] == ("simulated" in record["source"])
    run = gpu_check(bench, "--compare", path)
    assert run.returncode == 0, run.stdout + run.stderr


def compare_edited(bench, edit, case):
    """Compares with a made-up record that claims to be a GPU's."""
    record = json.loads(SIMULATED_RECORD.read_text())
    record["source"], record["card"]["simulated"] = "a real GPU", False
    edit(record)
    (bench.folder / "edited.json").write_text(json.dumps(record))
    return gpu_check(bench, "--compare", "edited.json", case)


@pytest.mark.parametrize(
    "value, accepted, outcome",
    [
        (1, False, "0 difference(s)"),
        (0, False, "recorded 0, simulated 1"),
        (0, True, "0 difference(s)"),
        (1, True, "accepted as a difference, but there is none"),
    ],
)
def test_a_record_that_differs_fails_unless_that_is_accepted(bench, value, accepted, outcome):
    fact = "blocks held by a descriptor alone"

    def edit(record):
        record["results"]["driver/handles"]["facts"][fact] = value
        if accepted:
            record["accepted_differences"][f"driver/handles: {fact}"] = "a reason"

    run = compare_edited(bench, edit, "driver/handles")
    assert outcome in run.stdout
    assert run.returncode == (0 if outcome == "0 difference(s)" else 1)


def test_a_record_with_an_experiment_missing_fails(bench):
    run = compare_edited(bench, lambda record: record["results"].clear(), "driver/lookup")
    assert run.returncode == 1 and "driver/lookup: the record has no result" in run.stdout


def test_the_simulated_card_is_set_up_like_the_recorded_one(bench):
    cases = ["driver/pool-growth", "driver/side-by-side", "driver/processes"]
    environment = dict(bench.base)
    bench.configure(sim_chunk="8MiB", sim_host_vmm="host", sim_nvml_pids="shifted")
    assert gpu_check(bench, "--simulate", *cases).returncode == 0
    assert gpu_check(bench, "--compare", SIMULATED_RECORD, *cases).returncode == 0
    bench.base = environment
    assert gpu_check(bench, "--compare", "gpu-check.json", *cases).returncode == 0
    usual = json.loads(SIMULATED_RECORD.read_text())["results"]
    for name, entry in written(bench)["results"].items():
        assert entry["facts"] != usual[name]["facts"], name
