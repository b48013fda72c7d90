"""Which card this is, and how to set up a simulated one like it."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from .case import Failed, Json, expect
from .cuda import HOST_LOCATIONS, Cuda, CudaError
from .machine import Machine
from .nvml import Nvml, NvmlError

CAPABILITY = 75, 76
INTEGRATED = 18
USUAL = "rtx3060"
# Not zero, so that the checks meet overhead as they will on a GPU. A named card has the others.
EVERY_CARD = {"MODULE": "2MiB"}
BARE_SIZE = {"CONTEXT": "300MiB", "FIRST_LAUNCH": "32MiB"}


def host_locations(attempt: Callable[[int], object]) -> str:
    """Where a real allocation works, in the words of the simulated card's settings."""
    working = []
    for name, location in HOST_LOCATIONS.items():
        try:
            attempt(location)
            working.append(name)
        except CudaError:
            pass
    return "both" if len(working) == 2 else "".join(working) or "off"


def pool_chunk(cuda: Cuda) -> int:
    try:
        cuda.alloc_async(1)
        return cuda.pool_reserved(cuda.hoarding_pool())
    except CudaError:
        return cuda.page()


def describe() -> Json:
    try:
        cuda = Cuda()
        nvml = Nvml(cuda.uuid())
    except (OSError, CudaError, NvmlError) as error:
        return {"missing": str(error)}
    name = ctypes.create_string_buffer(256)
    cuda.call("cuDeviceGetName", name, len(name), 0)
    simulated, (free, total), pids = cuda.has("vramcapSimRead"), cuda.memory(), nvml.processes()
    has_thin_loader = "/libcuda.so.1.1" in Path("/proc/self/maps").read_text()
    wsl = has_thin_loader if simulated else Path("/dev/dxg").exists()
    return {
        "name": name.value.decode(),
        "compute_capability": [cuda.get("cuDeviceGetAttribute", it, 0) for it in CAPABILITY],
        "integrated": cuda.get("cuDeviceGetAttribute", INTEGRATED, 0) == 1,
        "processor": os.uname().machine,
        "simulated": simulated,
        "uuid": cuda.uuid(),
        "driver": nvml.driver_version(),
        "cuda": cuda.get("cuDriverGetVersion"),
        "total": total,
        "free": free,
        "simulator": {
            "CARDS": str(total),
            "PAGE": str(cuda.page()),
            "CHUNK": str(pool_chunk(cuda)),
            "HOST_VMM": host_locations(lambda at: cuda.create(cuda.page(at), at)),
            "HOST_POOLS": host_locations(cuda.create_pool),
            "NVML_PIDS": "own" if os.getpid() in pids else "shifted" if pids else "none",
            "WSL": str(int(wsl)),
        },
    }


def simulate(machine: Machine, settings: dict[str, str]) -> Path:
    """Puts every later child on one simulated card, and returns the folder of its libraries."""
    os.environ.update({f"VRAMCAP_SIM_{name}": value for name, value in settings.items()})
    cards = os.environ.get("VRAMCAP_SIM_CARDS") or USUAL
    for name, value in (EVERY_CARD | (BARE_SIZE if cards[0].isdigit() else {})).items():
        os.environ.setdefault(f"VRAMCAP_SIM_{name}", value)
    os.environ["VRAMCAP_SIM_DIR"] = str(machine.scratch / "card")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    wanted = ["LD_LIBRARY_PATH", "LD_PRELOAD", "VRAMCAP_SIM_CARDS"]
    run = machine.execute([machine.vramcap, "run", "--simulate", cards, "--", "printenv", *wanted])
    expect(run.status == 0, f"cannot install the simulated card: {run.describe()}")
    folders, preloads, cards = run.output.splitlines()
    # The simulated runtime without vramcap, which some jobs must do without.
    others = (path for path in preloads.split(":") if Path(path).name != "libvramcap.so")
    os.environ.update(LD_LIBRARY_PATH=folders, LD_PRELOAD=":".join(others), VRAMCAP_SIM_CARDS=cards)
    return Path(folders.split(":")[0])


def attach(machine: Machine, libraries: Path = Path()) -> None:
    """Finds the card, from a child: the parent itself never starts CUDA."""
    card = machine.job(describe).result
    if "missing" in card:
        raise Failed(f"no GPU to check: {card['missing']}. --simulate uses the simulated card")
    machine.nvml = Nvml(card.pop("uuid"), str(libraries / "libnvidia-ml.so.1"))
    machine.card = card
