"""Every `console` block of the manual prints what it shows. Each section gets one shell."""

import contextlib
import os
import re
import subprocess
import time

import pytest
from support import BUILD, EXAMPLES, ROOT
from support.clients import PYTORCH
from support.groups import background
from support.machine import THREE_USERS, Machine
from support.manual import FENCED, PAGES

END = "--- the command has ended ---"
# What differs from run to run: PIDs, times, rates, counts of retries, and the state's folder.
VARIES = re.compile(
    r"pid \d+|^ +\d{2,} +(?=\d)|\brun-[\w-]+|\b[\d.]+ ?m?s\b|[\d.]+ \w+(/s| a second)"
    r"|in \d+ of the last|(?<=0 B) +\d+(?=  [A-Z])|state_dir \S+",
    re.MULTILINE,
)
# A reader types these once what they started in the background has got that far.
ASKED_AGAIN = re.compile(r"vramcap (status|health|set) ?")

# Nor does a reader go on before a job that they submitted runs or waits, or one that they killed has
# ended. On a busy machine that can take longer than a `sleep 1`, and the jobs would change places.
PATIENT_READER = """sleep() {
    command sleep "$@"
    while builtin kill -0 $! 2>/dev/null && ! pgrep --parent $! --exact sleep >/dev/null; do
        vramcap status | grep -A1 "(pid $!) in " | grep -q 'waits for a reserve' && break
        command sleep 0.02
    done
}
kill() { builtin kill "$@" && wait "$@"; }"""


def sections():
    for page, text in PAGES.items():
        for section in re.split(r"^(?=## )", text, flags=re.MULTILINE):
            if "```console" in section:
                title = section.partition("\n")[0].strip("# ")
                marks = [pytest.mark.clients] * ("import torch" in section)
                yield pytest.param(section, id=f"{page}: {title}", marks=marks)


def matches(shown, printed):
    """A line of three dots stands for any lines."""
    lines = VARIES.sub("#", shown).splitlines(keepends=True)
    pattern = "".join("(?:.*\n)*" if it == "...\n" else re.escape(it) for it in lines)
    return re.fullmatch(pattern, VARIES.sub("#", printed))


def test_output_that_differs_is_noticed():
    assert matches("a (pid 1)\n...\nb\n", "a (pid 22)\nx\nb\n")
    assert not matches("held 1 GiB\n", "held 2 GiB\n") and not matches("a\n", "a\nb\n")


def enter(shell, command):
    print(f"{{ {command}\n}} </dev/null\necho {END}", file=shell.stdin, flush=True)
    lines = []
    while (line := shell.stdout.readline()) != f"{END}\n":
        assert line, f"the shell has ended after {command}: {lines}"
        lines.append(line)
    return "".join(lines)


def follow(section, fence, shells):
    """`shells` go by what stands before the dollar sign of their prompt."""
    transcript = "".join(text for kind, text in FENCED.findall(section) if kind == fence)
    parts = re.split(r"^(\w*)\$ ", transcript, flags=re.MULTILINE)
    assert len(parts) > 1
    for shell in shells.values():
        assert enter(shell, PATIENT_READER) == ""
    for user, step in zip(parts[1::2], parts[2::2], strict=True):
        command, _, shown = step.partition("\n")
        deadline = time.monotonic() + 60 * bool(ASKED_AGAIN.match(command))
        while not matches(shown, printed := enter(shells[user], command)):
            if time.monotonic() > deadline:
                pytest.fail(f"{user}$ {command}\n{printed}", pytrace=False)
            time.sleep(0.5)


@pytest.mark.parametrize("section", [*sections()])
def test_a_sections_commands_print_what_it_shows(bench, section):
    for name, text in re.findall(r"(?s)[Ss]ave \w+ as `([\w.]+)`:\n\n```\w+\n(.*?)```", section):
        (bench.folder / name).write_text(text)
    environment = bench.base | {"PATH": f"{BUILD}:{EXAMPLES}:{PYTORCH.parent}:{os.environ['PATH']}"}
    environment["PYTHONPATH"] = str(ROOT / "python")
    del environment["VRAMCAP_SIM_DIR"]
    with background(bench, "bash", env=environment, stderr=subprocess.STDOUT) as shell:
        follow(section, "console", {"": shell})


def test_three_users_follow_the_guide(bench):
    machine = Machine(bench.configure(sim_cards="rtx3060,rtx3060"))
    section = PAGES["docs/guide.md"].split("### With several users")[1].split("\n## ")[0]
    options = {"env": machine.environment, "stderr": subprocess.STDOUT}
    with contextlib.ExitStack() as logins:
        shells = {}
        for user in THREE_USERS:
            login = background(bench, *machine.command("exec bash", user), **options)
            shells[user] = logins.enter_context(login)
            logins.callback(enter, shells[user], "kill $(jobs -p); wait")
        follow(section, "text", shells)
        machine.write_policy(dict(FENCED.findall(section))["toml"])
        assert "can never fit" in enter(shells["bob"], "vramcap run --reserve 9GiB -- true")
