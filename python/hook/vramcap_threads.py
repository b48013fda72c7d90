"""The system's own threads and locks, whatever the program puts in their place.

gevent and eventlet replace those in `_thread` with green ones. A green tracer would never yield, so
the program would hang the first time that it did.
"""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _original(name: str) -> Any:
    """A Python that ignores PYTHONPATH loads this only when CUDA starts, after any patching."""
    saved = getattr(sys.modules.get("gevent.monkey"), "saved", {}).get("_thread", {})
    # eventlet keeps an unpatched copy of the module under this name.
    module = sys.modules.get("__original_module__thread", _thread)
    return saved.get(name) or getattr(module, name)


allocate_lock = _original("allocate_lock")
get_ident = _original("get_ident")
RLock = _original("RLock")
start_new_thread = _original("start_new_thread")
