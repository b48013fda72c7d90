"""Stages a race in a puppet: calls run in threads, and the simulated driver stops them on cue."""

import itertools

from support import wait_until
from support.program import OUT

NUMBERS = itertools.count()


class Call:
    """A call in a thread of its own, in `context` if there is one. It may be `held_at` the next
    call of a driver function, its own or one that vramcap makes for it."""

    def __init__(self, program, name, *arguments, context=None, held_at=None):
        self.program, self.held_at, self.answers = program, held_at, f"answers{next(NUMBERS)}"
        sent = [{"buffer": it.hex()} if isinstance(it, bytes) else it for it in arguments]
        if held_at:
            program.call("vramcapSimHold", held_at)
        program.python(f"""
import threading
from __main__ import call
{self.answers} = []
def work():
    if {context}:
        call("cuCtxSetCurrent", [{context}])
    {self.answers}.append(call({name!r}, {sent!r}))
threading.Thread(target=work, daemon=True).start()
""")
        if held_at:
            wait_until(lambda: program.code("vramcapSimHeld", held_at))

    def finish(self):
        """Lets it go on, and waits for its code and its outputs."""
        if self.held_at:
            self.program.call("vramcapSimLetGo", self.held_at)
        [[code, *outputs]] = wait_until(lambda: self.program.python(f"result = {self.answers}"))
        return code, *(int.from_bytes(bytes.fromhex(it), "little") for it in outputs)


def context_in_the_making(program):
    """It stands in the driver, between the readings of the card before it and after it."""
    return Call(program, "cuDevicePrimaryCtxRetain", OUT, 0, held_at="cuDevicePrimaryCtxRetain")
