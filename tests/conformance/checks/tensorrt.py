"""How a TensorRT build asks for memory. Measured, not judged; it has never run on a GPU.

It answers four questions that decide which setting helps a build that runs out of memory: whether
the size that TensorRT asks for follows the card or the model, whether its buffer for the weights grows
matrix by matrix, whether it asks at all when `free` is too low, and whether it asks if the card has
virtual memory management before it uses that.
"""

import collections
import dataclasses
import json
import re
import time
from typing import Any

from ..case import Case, Json, expect
from ..child import hold
from ..cuda import GIB, MIB, Cuda
from ..machine import Machine
from .framework_jobs import load
from .frameworks import labelled, require_gpu

WIDTH = 8192
LAYER = 4 * WIDTH**2
ROOM = 2 * GIB
"""What the neighbour leaves free."""
SMALL, LARGE = 2 * LAYER, ROOM + 2 * LAYER
"""The constants of a model that fits in that room, and of one that does not."""
BESIDE_NEIGHBOUR = {
    "no setting": "",
    "headroom": "--headroom 256MiB",
    "spill": "--headroom 256MiB --spill 4GiB",
}
# A build takes longer than other jobs, and the neighbour outlives several.
TIMEOUTS_PER_BUILD, BUILDS = 3, 10


def network_flags(trt: Any) -> int:
    """Before TensorRT 10, a network's first dimension is an implicit batch unless this is said."""
    if int(trt.__version__.split(".")[0]) >= 10:
        return 0
    return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


def build(dry_run: bool, size: int) -> Json:
    """Builds an engine from `size` bytes of constants, no two alike, so that none is shared."""
    trt, numpy = load("tensorrt", dry_run), load("numpy", dry_run)
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network, as_is = builder.create_network(network_flags(trt)), trt.MatrixOperation.NONE
    tensor = network.add_input("input", trt.float32, (1, WIDTH))
    # The network only points to these.
    arrays = [numpy.full((WIDTH, WIDTH), n + 1, dtype="float32") for n in range(size // LAYER)]
    for array in arrays:
        constant = network.add_constant((WIDTH, WIDTH), trt.Weights(array)).get_output(0)
        product = network.add_matrix_multiply(tensor, as_is, constant, as_is).get_output(0)
        tensor = network.add_activation(product, trt.ActivationType.TANH).get_output(0)
    network.mark_output(tensor)
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    return {"built": engine is not None, "version": trt.__version__}


def neighbour() -> Json:
    cuda = Cuda()
    cuda.alloc(cuda.free_bytes() - ROOM)
    hold()
    return {}


def used_virtual_memory(device: Json) -> bool:
    held = [device["peak_makeup"], *device["timeline"]]
    return any(moment["by_kind"].get("vmm") for moment in held) or any(
        refused["kind"] == "vmm" for refused in device["refusal_groups"]
    )


def measure(machine: Machine, size: int, flags: str = "") -> Json:
    """A build that aborts has still been measured, so its exit status is only recorded."""
    report, log = machine.scratch / "tensorrt.json", machine.scratch / "tensorrt.log"
    report.unlink(missing_ok=True)
    log.write_text("")
    words = ["--report", str(report), "--log", "trace", "--log-file", str(log), *flags.split()]
    job = machine.call(build, machine.dry_run, size)
    run = machine.execute([machine.vramcap, "run", *words, "--", *job])
    run.raise_if_skipped()
    expect(report.exists(), run.describe())
    devices = json.loads(report.read_text())["devices"]
    expect(devices and "Traceback" not in run.output, run.describe())
    seen = {key: devices[0][key] for key in ("peak", "spilled_peak", "refusals", "largest_refused")}
    seen["virtual memory"] = used_virtual_memory(devices[0])
    handles = re.findall(r"made a handle of (\d+) bytes", log.read_text())
    seen["handles by size"] = dict(collections.Counter(handles).most_common(20))
    said = [line for line in run.output.splitlines() if re.search(r"(?i)memory|\[E\]", line)]
    ending = {"exit status": run.status, "built": False, "said": said[-5:]}
    return {"constants": size, "nvml peak": run.peak} | seen | ending | run.result


def demand(measured: Json) -> int:
    return int(max(measured["peak"], measured["largest_refused"] or 0))


def what_it_follows(base: Json, half_card: Json, larger_model: Json) -> str:
    changed = {"the card": half_card, "the model": larger_model}
    moved = (name for name, run in changed.items() if abs(demand(run) - demand(base)) > 256 * MIB)
    return " and ".join(moved) or "neither"


def how_it_grows(measured: Json) -> str:
    """A matrix's handle may be rounded up, and the first may hold a header as well."""
    handles = [(int(size), count) for size, count in measured["handles by size"].items()]
    matrices = sum(count for size, count in handles if LAYER <= size < LAYER + LAYER // 4)
    if any(size >= measured["constants"] for size, _ in handles):
        return "in one piece"
    if matrices >= measured["constants"] // LAYER - 1:
        return "matrix by matrix"
    in_all = sum(size * count for size, count in handles)
    return "in other steps" if in_all >= measured["constants"] else "not in virtual memory"


def whether_it_asks(measured: Json) -> str:
    if measured["refusals"] or measured["spilled_peak"]:
        return "yes"
    return "it did not need to" if measured["built"] else "no"


def whether_it_asks_for_vmm(usual: Json, vmm_off: Json) -> str:
    if not usual["virtual memory"]:
        return "it used none anyway"
    if vmm_off["virtual memory"]:
        return "no"
    return "yes" if vmm_off["built"] else "yes, and then it fails"


def tensorrt(machine: Machine) -> Json:
    require_gpu(machine, "TensorRT")
    seconds = machine.timeout * TIMEOUTS_PER_BUILD
    machine = dataclasses.replace(
        machine, timeout=seconds, deadline=time.monotonic() + BUILDS * seconds
    )
    small = measure(machine, SMALL)
    # Otherwise a TensorRT that is too old for the card would seem to give up for want of memory.
    expect(small["built"], f"the small model does not build on the whole card: {small['said']}")
    alone = {
        "small model": small,
        "small model, half the card": measure(machine, SMALL, "--limit 50%"),
        "large model": measure(machine, LARGE),
    }
    follows = what_it_follows(*alone.values())
    vmm_off = alone["large model, vmm off"] = measure(machine, LARGE, "--vmm off")
    beside: dict[str, Json] = {"small model": {}, "large model": {}}

    def build_beside_it() -> None:
        for name, flags in BESIDE_NEIGHBOUR.items():
            beside["small model"][name] = measure(machine, SMALL, flags)
            beside["large model"][name] = measure(machine, LARGE, flags)

    dataclasses.replace(machine, timeout=BUILDS * seconds).job(neighbour, on_hold=build_beside_it)
    asks = {name: whether_it_asks(run) for name, run in beside["large model"].items()}
    answers = {
        "its size follows": follows,
        "its weights' buffer grows": how_it_grows(alone["large model"]),
        "asks when free is low": asks,
        "asks before it uses virtual memory": whether_it_asks_for_vmm(
            alone["large model"], vmm_off
        ),
    }
    figures = {"alone": alone, "beside a neighbour": beside}
    return labelled(machine, {"status": "measured"}) | {"answers": answers, "figures": figures}


CASES = [Case("tensorrt/build", tensorrt)]
