"""What lets an unedited PyTorch script run on the simulated card, with a note for each change.

cuDNN, NCCL, cuFFT and cuSOLVER need NVIDIA's own driver, so something else stands in for each.
"""

from __future__ import annotations

import os

from vramcap_hook import after_import, note
from vramcap_kernels import wrap
from vramcap_libraries import Libraries
from vramcap_values import Values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

RECURRENT_LAYERS = (
    "cuDNN cannot run on a simulated card, so PyTorch's own recurrent layers stood in. They keep "
    "other buffers than cuDNN's, so a GPU may need much more or less."
)
ATTENTION = (
    "cuDNN cannot run on a simulated card, so PyTorch's own fused attention stood in where this "
    "card may use cuDNN's. cuDNN's workspace is missing from the figures."
)
COLLECTIVES = (
    "NCCL cannot run on a simulated card, so Gloo stood in. NCCL's buffers are missing from the "
    "figures, and can take hundreds of MiB on each card."
)
COPIES_BETWEEN_CARDS = (
    "NCCL cannot run on a simulated card, so plain copies between the cards stood in. NCCL's "
    "buffers are missing from the figures, and can take hundreds of MiB on each card."
)
TOO_OLD = (
    "This PyTorch is older than 2.9, so even its counters and masks hold values that no kernel "
    "computed. Sizes that depend on them are wrong, and `generate` may never end: use a newer one. "
    "cuDNN is turned off, so its workspaces are missing from the figures."
)
OWN_CACHE = "vramcap-simulated"


def install() -> None:
    after_import("torch", _adapt)


def _adapt(torch: Any) -> None:
    if not torch.version.cuda or not _has_simulated_driver():
        return
    _turn_off_cudnn(torch)
    _load_nvrtc_builtins(torch)
    after_import("torch.distributed.distributed_c10d", _replace_nccl)
    _copy_between_cards(torch)
    after_import("torch._inductor.runtime.cache_dir_utils", _keep_compiled_code_apart)
    after_import("vllm.envs", _keep_vllms_cache_apart)
    if not hasattr(torch.library, "get_kernel"):
        note(TOO_OLD)
        return
    values = Values(torch)
    wrap(torch, values.wrappers() | Libraries(torch, values).wrappers())
    _note_cudnn_users(torch)


def _has_simulated_driver() -> bool:
    """A start script may have put the real one back, whose memory the CPU must not touch."""
    import ctypes

    return hasattr(ctypes.CDLL("libcuda.so.1"), "vramcapSimRead")


def _turn_off_cudnn(torch: Any) -> None:
    """For good, as many scripts turn it on by name."""
    torch._C._set_cudnn_enabled(False)
    torch._C._set_sdp_use_cudnn(False)
    torch._C._set_cudnn_enabled = lambda enabled: None
    vars(type(torch.backends.cudnn))["enabled"].setter = torch._C._set_cudnn_enabled
    _stand_in_for_cudnns_attention(torch._C)


def _stand_in_for_cudnns_attention(core: Any) -> None:
    """A script that asks for it, with no plain attention to fall back on, gets the fused ones."""
    fused = "flash", "mem_efficient"
    setters = {it: getattr(core, f"_set_sdp_use_{it}") for it in (*fused, "math")}
    wanted = {it: getattr(core, f"_get_{it}_sdp_enabled")() for it in (*setters, "cudnn")}

    def setter(backend: str) -> Callable[[bool], None]:
        def choose(enabled: bool) -> None:
            wanted[backend] = enabled
            stands_in = wanted["cudnn"] and not wanted["math"]
            if stands_in:
                note(ATTENTION)
            for name, turn in setters.items():
                turn(wanted[name] or (stands_in and name in fused))

        return choose

    for backend in wanted:
        setattr(core, f"_set_sdp_use_{backend}", setter(backend))


def _note_cudnn_users(torch: Any) -> None:
    def attend(run: Callable[[], Any], *_: Any) -> Any:
        # PyTorch prefers cuDNN's attention on these cards alone.
        if torch.cuda.get_device_capability()[0] in (9, 10):
            note(ATTENTION)
        return run()

    aten = torch.ops.aten
    wrap(
        torch,
        {
            aten._scaled_dot_product_flash_attention.default: attend,
            aten._scaled_dot_product_efficient_attention.default: attend,
        },
    )

    # Without cuDNN a plain RNN has no operator of its own, but each layer calls this when moved.
    flatten = torch.nn.RNNBase.flatten_parameters

    def flatten_parameters(layer: Any) -> None:
        if any(weight.is_cuda for weight in layer.parameters()):
            note(RECURRENT_LAYERS)
        flatten(layer)

    torch.nn.RNNBase.flatten_parameters = flatten_parameters


def _load_nvrtc_builtins(torch: Any) -> None:
    """PyTorch compiles some operators, such as `prod`, as it runs. It loads what that needs from
    its wheels only where it finds NVIDIA's own runtime."""
    import ctypes
    import glob

    packages = glob.escape(os.path.dirname(torch.__path__[0]))
    for path in glob.glob(f"{packages}/nvidia/*/lib/libnvrtc-builtins.so.*"):
        ctypes.CDLL(path)


def _replace_nccl(c10d: Any) -> None:
    """Every process group is made by this one function, whatever the program called."""
    make = c10d._new_process_group_helper

    def make_with_gloo(
        size: int, rank: int, ranks: Any, backend: str, *rest: Any, **named: Any
    ) -> Any:
        if "nccl" in backend or backend == c10d.Backend.UNDEFINED:
            note(COLLECTIVES)
            backend = c10d.Backend("gloo")
            named = {key: it for key, it in named.items() if not key.endswith("_options")}
        # The simulated runtime knows Gloo's threads by this name, and keeps them off card 0. Older
        # PyTorch does not name them, but a thread inherits the name of the one that starts it.
        own_name = _rename_thread(b"pt_gloo")
        try:
            return make(size, rank, ranks, backend, *rest, **named)
        finally:
            _rename_thread(own_name)

    c10d._new_process_group_helper = make_with_gloo


def _copy_between_cards(torch: Any) -> None:
    """DataParallel, which Trainer uses where it sees several cards, calls NCCL by itself."""

    def broadcast(tensor: Any, devices: list[int]) -> list[Any]:
        note(COPIES_BETWEEN_CARDS)
        return [tensor if it == tensor.get_device() else tensor.detach().to(it) for it in devices]

    def broadcast_each(tensors: Any, devices: list[int], _buffer_size: int) -> list[list[Any]]:
        copies = [broadcast(it, devices) for it in tensors]
        return [[it[index] for it in copies] for index in range(len(devices))]

    torch._C._broadcast, torch._C._broadcast_coalesced = broadcast, broadcast_each
    # PyTorch then adds the gradients up by copies of its own.
    torch.cuda.nccl.is_available = lambda _tensors: False


def _rename_thread(name: bytes) -> bytes:
    """Returns the name that it had."""
    with open("/proc/thread-self/comm", "r+b", buffering=0) as file:
        old = file.read().removesuffix(b"\n")
        file.write(name)
    return old


def _keep_compiled_code_apart(folders: Any) -> None:
    """torch.compile remembers which kernel was fastest, and a GPU must not get this card's choice."""
    _use_subfolder("TORCHINDUCTOR_CACHE_DIR", folders.default_cache_dir())


def _keep_vllms_cache_apart(settings: Any) -> None:
    """vLLM keeps torch.compile's work in a cache of its own, with its other timings and sizes."""
    _use_subfolder("VLLM_CACHE_ROOT", settings.VLLM_CACHE_ROOT)


def _use_subfolder(variable: str, default: str) -> None:
    folder = os.environ.get(variable) or default
    if os.path.basename(folder) != OWN_CACHE:
        os.environ[variable] = os.path.join(folder, OWN_CACHE)
