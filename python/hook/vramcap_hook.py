"""What the parts of the hook share: a call after an import, and a way to reach the report.

Only built-in modules are imported at the start. The script's folder is not yet on `sys.path`,
so an early `import json` would take the place of the program's own json.py. The hook's folder
leaves `sys.path` once `start` returns, so the parts import each other at their top.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callback = Callable[[Any], object]

# Read now, as the program may change its environment.
_MODES = os.environ.get("VRAMCAP_HOOK", "").split(",")
# One for each `vramcap run` that this process is inside, the innermost last.
INBOXES = os.environ.get("VRAMCAP_HOOK_INBOXES", "").split("\n")
_PARTS = {"simulated": "vramcap_simulated", "trace": "vramcap_trace", "cache": "vramcap_cache"}

_waiting: dict[str, list[Callback]] = {}
_noted: set[str] = set()


def start(folder: str) -> None:
    atexit.register(_tell_of_death)
    for mode, name in _PARTS.items():
        if mode in _MODES and os.path.exists(os.path.join(folder, name + ".py")):
            _guarded(lambda name: __import__(name).install(), name, name)


def _tell_of_death() -> None:
    """Leaves word if an out-of-memory error has ended the program, however long its exit takes."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A prompt, a notebook and a test runner set these too, for errors that they outlive.
    if trace is None or hasattr(sys, "ps1"):
        return
    is_uncaught = trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    names = [type(it).__name__ for it in (error, getattr(error, "__cause__", None))]
    if is_uncaught and "OutOfMemoryError" in names:
        for inbox in INBOXES:
            _add(inbox, f"{os.getpid()}.death", str(os.getpid()).encode())


def after_import(name: str, callback: Callback) -> None:
    """Calls `callback` with the module `name` as soon as it has been imported, or now if it has.

    An exception in `callback` becomes a note, and never reaches the program.
    """
    if name in sys.modules:
        _guarded(callback, sys.modules[name], name)
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(callback)


def note(text: str) -> None:
    """Adds one line to the report's notes, and says it on stderr once for the whole run."""
    if text in _noted:
        return
    _noted.add(text)
    line = text.encode(errors="backslashreplace")
    # Named for its text, so that only one process of the tree can be the first.
    name = f"{int.from_bytes(line, 'big') % (2**61 - 1):x}.note"
    is_first = [_add(inbox, name, line) for inbox in INBOXES][-1]
    if is_first and "quiet" not in _MODES and sys.__stderr__ is not None:
        shown = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
        try:
            os.write(2, f"vramcap: {shown}\n".encode())
        except OSError:
            pass


def deliver(name: str, contents: bytes) -> None:
    """Replaces the file `name` in each inbox, in one step."""
    for inbox in INBOXES:
        os.replace(_draft(inbox, contents), os.path.join(inbox, name))


def _draft(inbox: str, contents: bytes) -> str:
    os.makedirs(inbox, mode=0o700, exist_ok=True)
    path = os.path.join(inbox, os.urandom(8).hex() + ".draft")
    try:
        with open(path, "xb") as file:
            file.write(contents)
    except OSError:
        os.unlink(path)
        raise
    return path


def _add(inbox: str, name: str, contents: bytes) -> bool:
    """False if another process has added it already."""
    try:
        draft = _draft(inbox, contents)
        try:
            os.link(draft, os.path.join(inbox, name))
        finally:
            os.unlink(draft)
    except OSError as error:
        # A process that has changed user cannot write there, and still says its note.
        return not isinstance(error, FileExistsError)
    return True


def _guarded(callback: Callback, argument: object, subject: str) -> None:
    try:
        callback(argument)
    except Exception as error:  # noqa: BLE001 - a fault of ours must not reach the program
        note(f"The Python hook failed on {subject}, and the program goes on without it: {error!r}")


class _Finder:
    """Finds nothing itself: it marks what the other finders find."""

    def __init__(self) -> None:
        # Another wrapping finder may ask every finder again, this one too.
        self.asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self.asking:
            return None
        self.asking.add(name)
        try:
            finders = [it for it in sys.meta_path if hasattr(it, "find_spec")]
            spec = next(filter(None, (it.find_spec(name, path, target) for it in finders)), None)
        finally:
            self.asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module is executed."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(name, ()):
            _guarded(callback, sys.modules.get(name, module), name)
