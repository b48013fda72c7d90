"""Read and steer vramcap from inside a program that runs under it.

Importing this module caps nothing: start the program with `vramcap run -- python ...`.
"""

from __future__ import annotations

import ctypes
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, TypeVar

__all__ = [
    "Error",
    "NotActiveError",
    "Stats",
    "active",
    "get_include",
    "limit",
    "phase",
    "reset_peak",
    "stats",
    "version",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_INVALID_ARGUMENT = 1
_process = ctypes.CDLL(None)


class Error(RuntimeError):
    """vramcap could not do what was asked."""


class NotActiveError(Error):
    """The process was started without the preload."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """One device's figures, in bytes. The order is that of `struct vramcap_stats`."""

    real_total: int
    """The card's own size."""
    limit: int
    """The most that this process may use; the whole card when there is no cap."""
    total: int
    """The total that this process is shown."""
    free: int
    """The free memory that this process is shown."""
    used: int
    """What the group holds on the card. Spilled and imported memory is not counted."""
    process_used: int
    """This process's part of `used`."""
    peak: int
    """The highest `used` since the start or `reset_peak`."""
    spilled: int
    """Host memory that stands in for this card's."""
    spilled_peak: int
    refusals: int
    """How many requests were refused, by vramcap or by the driver."""
    largest_refused: int


def active() -> bool:
    """Whether vramcap is preloaded into this process."""
    return hasattr(_process, "vramcap_active") and bool(_process.vramcap_active())


def version() -> str:
    """The version of the preloaded library, which may differ from this package's."""
    _require_preload()
    return _text_of("vramcap_version")


def stats(device: int = 0) -> Stats:
    """The figures of the device with this CUDA ordinal. CUDA must have been initialised."""
    if not 0 <= device < 1 << 31:
        raise ValueError(f"{device} is not a CUDA ordinal")
    words = (ctypes.c_uint64 * (1 + len(dataclasses.fields(Stats))))()
    _call("vramcap_get_stats", device, words, ctypes.c_size_t(ctypes.sizeof(words)))
    return Stats(*words[1:])


def reset_peak() -> None:
    """Starts `Stats.peak` afresh, for the whole group. The report keeps the whole run's peak."""
    _call("vramcap_reset_peak")


class _Limit(ContextDecorator):
    def __init__(self, size: str) -> None:
        self._size, self._is_used = size, False
        self._tokens: list[ctypes.c_uint64] = []

    def __enter__(self) -> None:
        self._is_used, token = True, ctypes.c_uint64()
        _call("vramcap_lower_limit", _c_string(self._size), ctypes.byref(token))
        self._tokens.append(token)

    def __exit__(self, *_: object) -> None:
        _call("vramcap_restore_limit", self._tokens.pop())

    def __call__(self, function: _Function) -> _Function:
        self._is_used = True
        return super().__call__(function)

    def __del__(self) -> None:
        if not self._is_used:
            advice = f"write `with vramcap.limit({self._size!r}):`"
            warnings.warn(f"this limit never applied: {advice}", RuntimeWarning, stacklevel=2)


def limit(size: str | int) -> _Limit:
    """In a `with`, holds this process and all its threads to "4GiB", "50%", "1=2GiB" or bytes.

    It can only tighten the limits in force, and frees nothing.
    """
    return _Limit(str(size))


# No lock, which a forked child could find held: at worst, threads mislabel a moment.
_open_phases: dict[object, bytes] = {}


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Names a stretch of the run in the report. At its end, an enclosing phase resumes."""
    key, text = object(), _c_string(name)
    _call("vramcap_phase", text)
    _open_phases[key] = text
    try:
        yield
    finally:
        del _open_phases[key]
        _call("vramcap_phase", [None, *_open_phases.values()][-1])


def get_include() -> str:
    """The folder that holds `vramcap.h`."""
    return os.path.join(os.path.dirname(__file__), "include")


def _require_preload() -> None:
    if not active():
        raise NotActiveError(
            "vramcap is not preloaded into this process: start it with `vramcap run -- python ...`"
        )


def _c_string(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character")
    return text.encode(errors="replace")


def _text_of(function_name: str) -> str:
    function = _process[function_name]
    function.restype = ctypes.c_char_p
    text: bytes = function()
    return text.decode(errors="replace")


def _call(function_name: str, *arguments: object) -> None:
    _require_preload()
    status = _process[function_name](*arguments)
    if status != 0:
        cause = _text_of("vramcap_last_error")
        raise ValueError(cause) if status == _INVALID_ARGUMENT else Error(cause)
