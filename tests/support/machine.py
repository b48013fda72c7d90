"""A machine with users and a policy: a mount namespace with its own /etc, /home, /usr/local and
/dev/shm. Making one takes root."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import BUILD, DEPS, ROOT, VRAMCAP, wait_until
from support.groups import fixture
from support.program import Program
from support.waiters import has_waited_in_line

USERS = {"alice": 51001, "bob": 51002}
THREE_USERS = USERS | {"chen": 51003}
COMMAND, PRELOAD = "/usr/local/bin/vramcap", "/usr/local/lib/libvramcap.so"
MOUNTS = """set -e
cp -a /etc "$1/etc"; mount --bind "$1/etc" /etc; mount --bind "$1/local" /usr/local
# Root's `status --all-users` would find the groups of the tests that run beside this one. So of the
# temporary folder, $2, only the folders that are named after it stay in sight.
temporary=$2; shift 2; mount -t tmpfs -o mode=1777 none /var/tmp
for kept; do mkdir -p "/var/tmp/$kept"; mount --rbind "$temporary/$kept" "/var/tmp/$kept"; done
mount --move /var/tmp "$temporary"
for folder in /home /dev/shm /var/tmp; do mount -t tmpfs -o mode=1777 none $folder; done
echo ready; read -r _"""


class Asker(Program):
    """A running ask.c."""

    def ask(self, mib):
        """Whether it got that much, and the total that it is shown in MiB."""
        self.begin_to_ask(mib)
        return self.answer()

    def answer(self):
        answer = self.process.stdout.readline()
        assert answer, f"it ended with {self.process.wait()}: {self.stderr()}"
        is_granted, total = map(int, answer.split())
        return bool(is_granted), total

    def begin_to_ask(self, mib):
        print(mib, file=self.process.stdin, flush=True)

    def gets(self, mib):
        return self.ask(mib)[0]


class Holder(Program):
    """Keeps a machine's mount namespace, and ends all that runs there when it is closed."""

    def __init__(self, command, environment, state):
        super().__init__(command, environment)
        self.state = state.stat()

    def close(self):
        """A login's processes outlive their `su`, and containers their commands. Each has this
        machine's /usr/local/state mounted."""
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.path.samestat(self.state, (process / "root/usr/local/state").stat()):
                    os.kill(int(process.name), signal.SIGKILL)
        super().close()


class Machine:
    def __init__(self, bench):
        self.furnish(bench)
        temporary, needed = Path(tempfile.gettempdir()), (ROOT, BUILD, DEPS, bench.folder)
        kept = [it.relative_to(temporary) for it in needed if temporary in it.parents]
        arguments = map(str, (bench.folder, temporary, *kept))
        mounts = ["unshare", "--mount", "sh", "-c", MOUNTS, "-", *arguments]
        holder = Holder(mounts, self.environment, bench.folder / "local/state")
        bench.programs.append(holder)
        assert holder.process.stdout.readline() == "ready\n", holder.stderr()
        self.holder, self.etc = holder.process.pid, bench.folder / "etc"
        self.enter = ["nsenter", "--mount", f"--target={holder.process.pid}"]
        self.add_users()

    def furnish(self, bench):
        """Fills the folder that becomes /usr/local."""
        if os.geteuid() or bench.execute("unshare", "--mount", "true").returncode:
            pytest.skip("needs root, and a mount namespace")
        self.bench, local = bench, bench.folder / "local"
        shutil.copytree(bench.card_libraries, local / "card")
        (local / "bin").mkdir()
        (local / "lib").mkdir()
        shutil.copy(VRAMCAP, local / "bin")
        shutil.copy(fixture(bench, "ask"), local / "bin")
        shutil.copy(bench.library, local / "lib")
        bench.configure(sim_dir=local / "state").judge.figure("used")
        bench.execute("chmod", "-R", "a+rwX", local / "state", check=True)
        bench.execute("chmod", "-R", "a+rX", local, check=True)
        self.variables = {"LD_LIBRARY_PATH": "/usr/local/card"} | {
            name: "/usr/local/state" if name == "VRAMCAP_SIM_DIR" else value
            for name, value in bench.base.items()
            if name.startswith("VRAMCAP_SIM_")
        }
        self.environment = self.variables | {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin"}

    def add_users(self):
        self.environment["HOME"] = "/home/root"
        self.shell("mkdir -m 700 /home/root", check=True)
        for name, number in THREE_USERS.items():
            self.append("passwd", f"{name}:x:{number}:{number}::/home/{name}:/bin/sh")
            self.append("shadow", f"{name}:*:20000:0:99999:7:::")
            self.append("group", f"{name}:x:{number}:")
            self.shell(f"install -d -m 700 -o {name} /home/{name}", check=True)
        # A login starts with no variables, so the card is set up as the preload is.
        for name, value in self.variables.items():
            self.append("security/pam_env.conf", f"{name} DEFAULT={value}")

    def append(self, name, text):
        (self.etc / name).parent.mkdir(exist_ok=True)
        with (self.etc / name).open("a") as file:
            print(text, file=file)

    def install(self, name):
        """Puts a program of fixtures/groups on every user's path."""
        shutil.copy(fixture(self.bench, name), self.bench.folder / "local/bin")

    def write_policy(self, text):
        """In place, and in one write: a running job would take an emptied file for a policy."""
        path = self.etc / "vramcap/config.toml"
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(text.encode().ljust(path.stat().st_size, b"\n"))

    def command(self, script, user):
        """With a `user`, the script runs in a real login."""
        return [*self.enter, *(["su", "--login", user] if user else ["sh"]), "-c", script]

    def shell(self, script, user=None, **options):
        command = self.command(script, user)
        return self.bench.execute(
            *command, env=self.environment, stdin=subprocess.DEVNULL, **options
        )

    def start(self, script, user=None):
        """`script` must end in `ask`."""
        self.bench.programs.append(Asker(self.command(script, user), self.environment))
        return self.bench.programs[-1]

    def queued(self, flags, user):
        """An `ask` whose `run` has said that it waits."""
        program = self.start(f"exec vramcap run --queue {flags} -- ask", user)
        wait_until(lambda: has_waited_in_line(program.stderr()))
        return program

    def pids(self, user, name, words=""):
        """Of the user's living processes on this machine. Another test's machine has the same users."""
        own = os.readlink(f"/proc/{self.holder}/ns/mnt")

        def is_here(pid):
            with contextlib.suppress(OSError):
                is_named = Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"
                return is_named and os.readlink(f"/proc/{pid}/ns/mnt") == own

        found = self.shell(f"pgrep --euid {user} --full '{words}'").stdout.split()
        return [int(it) for it in found if is_here(it)]

    def status(self, flags="", user=None):
        return json.loads(self.shell(f"vramcap status --json {flags}", user).stdout)
