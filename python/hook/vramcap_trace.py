"""`--trace`: follows this process's GPU memory by line, and keeps that on file for the report.

Nothing starts until the process turns to CUDA. From then on one thread of ours does the work.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

from vramcap_driver import Driver, stack
from vramcap_hook import after_import, deliver, note
from vramcap_pytorch import PyTorch
from vramcap_threads import RLock, allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# The library also calls `start` when CUDA starts, but only a running main thread hears that.
_GPU_PACKAGES = ("cupy", "numba.cuda", "cuda.bindings", "pycuda", "tensorrt")
_LOOK_MS = 100
# The least seconds between two files, unless a request has failed.
_WRITE_PERIOD = 0.2
_LONGEST_END = 30.0
# More than the library queues. A daemon thread may go on adding to them for ever.
_MOST_EVENTS_AT_THE_END = 1 << 16

_starting = allocate_lock()
_tracer: Tracer | None = None


def install() -> None:
    after_import("torch", _follow_once_started)
    for name in _GPU_PACKAGES:
        after_import(name, lambda _: start())
    # Registered first, so that it runs after the program's own.
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_forget)


def _follow_once_started(torch: Any) -> None:
    # Not by `_lazy_call`: this may run in the midst of PyTorch's start, which holds that one's lock.
    if torch.cuda.is_initialized():
        start(torch)
    else:
        torch.cuda._queued_calls.append((lambda: start(torch), []))


def start(torch: Any = None, caller: FrameType | None = None) -> None:
    """Starts the tracer unless it runs, and follows `torch` too if that is given."""
    global _tracer
    # The library's call can come in the midst of another.
    if not _starting.acquire(blocking=torch is not None):
        return
    try:
        if _tracer is None:
            _tracer = Tracer(caller)
        if torch is not None:
            _tracer.guarded(lambda it: it.follow(torch))
    except Exception as error:  # noqa: BLE001 - a fault of ours must not reach the program
        _give_up(error)
    finally:
        _starting.release()


def _finish() -> None:
    if _tracer is not None:
        _tracer.finish()


def _forget() -> None:
    """A forked child has neither the thread nor the parent's GPU memory."""
    global _starting, _tracer
    _starting, _tracer = allocate_lock(), None


def _give_up(error: Exception) -> None:
    note(f"--trace has stopped in a Python process, which goes on without it: {error!r}")


class Tracer:
    def __init__(self, caller: FrameType | None) -> None:
        import json
        import signal

        self._encode = json.dumps
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}.trace"
        self._lock = RLock()
        self._is_running, self._is_ending, self._has_news = True, False, False
        self._serving = allocate_lock()
        self._serving.acquire()
        self._written_at = self._looked_at = self._failed_at = 0.0
        self._uuids: dict[int, str] = {}
        self._pytorch: PyTorch | None = None
        self._driver = Driver()
        # The call that started CUDA may have allocated too.
        while self._driver.wait(0):
            self._driver.record(caller)
            self._has_news = True
        # The thread inherits the mask, and so never takes a signal that the program waits for.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            start_new_thread(self._serve, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def guarded(self, work: Callable[[Tracer], object]) -> None:
        with self._lock:
            try:
                if self._is_running:
                    work(self)
            except Exception as error:  # noqa: BLE001 - a fault of ours must not reach the program
                self._is_running = False
                _give_up(error)

    def follow(self, torch: Any) -> None:
        # Any other allocator takes each tensor from the driver, where it is seen.
        if torch.cuda.get_allocator_backend() != "native":
            return
        self._pytorch = PyTorch(torch)
        self._driver.leave_out_pytorch()

        def on_failure(device: int, size: int, *_: object) -> None:
            caller = sys._getframe().f_back
            self.guarded(lambda it: it._pytorch_failed(device, size, caller))

        torch._C._cuda_attach_out_of_memory_observer(on_failure)

    def _pytorch_failed(self, device: int, size: int, caller: FrameType | None) -> None:
        if self._pytorch is not None:
            self._pytorch.fail(device, stack(caller), size)
            self._write()

    def _serve(self) -> None:
        left = _MOST_EVENTS_AT_THE_END
        while self._is_running:
            is_ending = self._is_ending
            left -= is_ending
            if left > 0 and self._driver.wait(0 if is_ending else _LOOK_MS):
                self.guarded(Tracer._record)
            else:
                self.guarded(Tracer._look_last if is_ending else Tracer._look)
        self._serving.release()

    def _record(self) -> None:
        self._has_news = True
        if self._driver.record() and time.monotonic() - self._failed_at > _WRITE_PERIOD:
            # The program may die of it before the next look.
            self._write()
            self._failed_at = time.monotonic()
        elif time.monotonic() - self._looked_at > _LOOK_MS / 1000:
            self._look()

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        if self._pytorch is not None and self._pytorch.look():
            self._has_news = True
        if self._has_news and self._looked_at - self._written_at > _WRITE_PERIOD:
            self._write()

    def finish(self) -> None:
        """Waits for the thread to end, so that Python does not shut down under it."""
        self._is_ending = True
        if self._serving.acquire(timeout=_LONGEST_END):
            self._serving.release()

    def _look_last(self) -> None:
        if self._pytorch is not None:
            self._pytorch.look(is_last=True)
        self._write()
        self._is_running = False

    def _write(self) -> None:
        sources = {"driver": self._driver, "pytorch": self._pytorch}
        traces = []
        for name, source in sources.items():
            for device, tally in source.tallies.items() if source else ():
                if device not in self._uuids:
                    self._uuids[device] = self._driver.uuid(device)
                about = {"pid": os.getpid(), "uuid": self._uuids[device], "source": name}
                traces.append({**about, **tally.describe()})
        if traces:
            deliver(self._name, self._encode(traces).encode())
        self._has_news, self._written_at = False, time.monotonic()
