"""The parent's side: starts each job in a child, under a timeout, and watches the card."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .case import Failed, Json, Skipped, expect
from .child import HOLD, RESULT, SKIPPED
from .nvml import Nvml

SAMPLE_SECONDS = 0.005


@dataclass
class Run:
    """`peak` and `held` (one for each `hold()`) are NVML's bytes above those before the start."""

    status: int = 0
    output: str = ""
    result: Json = field(default_factory=dict)
    peak: int = 0
    held: list[int] = field(default_factory=list)
    is_on_wsl: bool = False

    def describe(self) -> str:
        # In whole lines: half of a user's name would not be found and kept out of the record.
        last_lines = "\n".join(self.output.strip().splitlines()[-20:])
        return f"exit status {self.status}: {last_lines}"

    def raise_if_skipped(self) -> None:
        if SKIPPED in self.result:
            raise Skipped(self.result[SKIPPED])


@dataclass
class Machine:
    vramcap: Path
    replay: Path
    scratch: Path
    deadline: float
    timeout: float
    dry_run: bool
    nvcc: str | None
    card: Json = field(default_factory=dict)
    nvml: Nvml | None = None

    def execute(
        self,
        command: Sequence[str | Path],
        flags: str | None = None,
        variables: dict[str, str] | None = None,
        on_hold: Callable[[], None] = lambda: None,
    ) -> Run:
        """Runs `command` under `vramcap run` with `flags`; with none, without vramcap."""
        if flags is not None:
            command = [self.vramcap, "run", *flags.split(), "--", *command]
        # The first jobs are those that find the card.
        run = Run(is_on_wsl=bool(self.card) and self.card["simulator"]["WSL"] == "1")
        with self.watching(run) as sample, self.child(command, variables or {}) as child:
            assert child.stdin and child.stdout
            for line in child.stdout:
                # What the child last wrote to stderr may lack its newline.
                if line.rstrip().endswith(HOLD):
                    run.held.append(sample())
                    on_hold()
                    print(file=child.stdin, flush=True)
                elif RESULT in line:
                    run.result = json.loads(line.partition(RESULT)[2])
                else:
                    run.output += line
            run.status = child.wait()
        return run

    def job(self, function: Callable[..., Json], *arguments: Any, **options: Any) -> Run:
        """Runs `function(*arguments)` in a child, which must succeed."""
        run = self.execute(self.call(function, *arguments), **options)
        expect(run.status == 0, run.describe())
        run.raise_if_skipped()
        return run

    @staticmethod
    def call(function: Callable[..., Json], *arguments: Any) -> list[str]:
        """The command that runs `function(*arguments)`."""
        call = [function.__module__, function.__name__, json.dumps(arguments)]
        return [sys.executable, "-m", "conformance.child", *call]

    @contextlib.contextmanager
    def child(
        self, command: Sequence[str | Path], variables: dict[str, str]
    ) -> Iterator["subprocess.Popen[str]"]:
        seconds = min(self.timeout, self.deadline - time.monotonic())
        expect(seconds > 0, "not run: the suite is out of time")
        child = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        timed_out = threading.Event()

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        def time_out() -> None:
            timed_out.set()
            kill()

        timer = threading.Timer(seconds, time_out)
        timer.start()
        with child:
            try:
                yield child
            finally:
                timer.cancel()
                if child.returncode is None:
                    kill()
        if timed_out.is_set():
            raise Failed(f"timed out after {seconds:.0f} s")

    @contextlib.contextmanager
    def watching(self, run: Run) -> Iterator[Callable[[], int]]:
        before, done, samples = self.settled(), threading.Event(), [0]

        def sample() -> int:
            samples.append(used := self.used() - before)
            return used

        def watch() -> None:
            while not done.wait(SAMPLE_SECONDS):
                sample()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield sample
        finally:
            done.set()
            watcher.join()
            run.peak = max(samples)

    def used(self) -> int:
        return self.nvml.used() if self.nvml else 0

    def settled(self) -> int:
        """A real driver takes a moment to reclaim what the last child held."""
        used = self.used()
        for _ in range(20 if self.nvml and not self.card["simulated"] else 0):
            time.sleep(0.1)
            earlier, used = used, self.used()
            if used >= earlier:
                break
        return used


@contextlib.contextmanager
def clean_environment() -> Iterator[Path]:
    """Drops the user's own settings, which would change the verdicts. Yields a scratch folder."""
    for name in list(os.environ):
        if name.startswith("VRAMCAP_") and not name.startswith("VRAMCAP_SIM_"):
            del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        os.environ.update(VRAMCAP_CONFIG=os.devnull, VRAMCAP_STATE_DIR=f"{scratch}/state")
        yield Path(scratch)
