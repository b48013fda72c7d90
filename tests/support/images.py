"""Container images, made from this machine's own files, since the tests reach no registry."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from support import DEPS
from support.compile import FIXTURES, compile_program
from support.groups import fixture
from support.machine import USERS

MUSL = DEPS / "musl/lib/ld-musl-x86_64.so.1"
# The files that each is made of, and what its Dockerfile would add.
IMAGES = {
    "plain": ("glibc", []),
    "user": ("glibc", ["USER 1000"]),
    "preload": ("glibc", ["ENV LD_PRELOAD=libm.so.6"]),
    "musl": ("musl", []),
}


def musl_program():
    """It prints hello."""
    if not MUSL.exists():
        pytest.skip("musl's loader is fetched from Debian")
    link = ["-nodefaultlibs", MUSL, f"-Wl,--dynamic-linker={MUSL}", "-Wl,--as-needed"]
    return compile_program(FIXTURES / "unnoticed/hello.c", *link)


def glibc_files(bench):
    """A shell, `ask`, and the simulated driver where NVIDIA's toolkit would put the real one."""
    files = {f"bin/{it}": shutil.which(it) for it in ("sh", "env", "id", "printenv", "sleep")}
    files["bin/ask"] = fixture(bench, "ask")
    files |= {f"usr/lib/{it.name}": it for it in bench.card_libraries.glob("*.so.1")}
    environment = bench.environment(LD_PRELOAD="libm.so.6")
    needed = bench.execute("ldd", *files.values(), bench.library, env=environment).stdout
    return files | {it: it for it in re.findall(r"\s(/(?:usr/)?lib\S+) \(", needed)}


def musl_files(_):
    return {"bin/hello": musl_program(), str(MUSL): MUSL}


def unpacked(machine, kind):
    """The path of an image's root folder, on the machine."""
    root = machine.bench.folder / "local/images" / kind
    if not root.exists():
        for path, file in {"glibc": glibc_files, "musl": musl_files}[kind](machine.bench).items():
            copy = root / Path(path).relative_to("/" if path.startswith("/") else "")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        for folder in "dev", "etc", "proc", "sys", "tmp", "var/tmp":
            (root / folder).mkdir(parents=True)
        # In an image, a name of the host's is unknown, or somebody else's.
        (root / "etc/passwd").write_text(f"root:x:0:0::/:\nalice:x:{USERS['bob']}:0::/:\n")
        (root / "etc/group").write_text("root:x:0:\n")
    return f"/usr/local/images/{kind}"


def import_image(machine, tool, user, name, folder=None):
    kind, changes = IMAGES.get(name, (None, []))
    card = [f"ENV {it}={value}" for it, value in machine.variables.items() if "_SIM_" in it]
    flags = shlex.join(f"--change={it}" for it in [*changes, *card, "ENV PATH=/bin"])
    pack = f"tar --create --directory {folder or unpacked(machine, kind)} ."
    done = machine.shell(f"{pack} | {tool} import {flags} - {name}", user)
    assert done.returncode == 0, done.stderr


class Engine:
    """One user's Docker or Podman on a machine."""

    def __init__(self, machine, tool, user, flags=""):
        self.machine, self.tool, self.user, self.flags = machine, tool, user, flags
        self.imported = set()

    def run(self, flags="", image="plain"):
        """A command line that lacks only the container's command."""
        if image not in self.imported:
            import_image(self.machine, self.tool, self.user, image)
            self.imported.add(image)
        return f"{self.tool} run {self.flags} {flags} {image}"

    def under_run(self, settings, flags="-i --rm", image="plain"):
        return f"exec vramcap run {settings} -- {self.run(flags, image)}"

    def with_env(self, settings, flags="-i --rm", image="plain"):
        return self.run(f"$(vramcap env --format {self.tool} {settings}) {flags}", image)

    def start(self, script):
        return self.machine.start(script, self.user)

    def shell(self, script, **options):
        return self.machine.shell(script, self.user, **options)

    def running(self):
        return self.shell(f"{self.tool} ps --quiet", check=True).stdout.split()

    def groups(self):
        """What `status` on the host shows each group to hold, in MiB."""
        groups = self.machine.status(user=self.user)["groups"]
        return {it["name"]: sum(card["used"] for card in it["devices"]) >> 20 for it in groups}
