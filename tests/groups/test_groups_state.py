"""State that cannot be trusted gets a clear error, and nothing runs uncapped."""

import os
import random
import shutil
import struct

import pytest
from support import GIB, MIB, VRAMCAP
from support.groups import kill, unshared
from support.program import OUT


def assert_nothing_runs(bench, cause, launcher=()):
    refused = bench.execute(*launcher, VRAMCAP, "run", "--", "echo", "started")
    assert (refused.returncode, refused.stdout) == (125, "")
    program = bench.start(*launcher, env=bench.environment(preload=True))
    assert program.code("cuInit", 0) != 0
    assert program.code("cuDevicePrimaryCtxRetain", OUT, 0) != 0
    assert program.try_alloc(2 * GIB) != 0
    assert bench.judge.figure("peak") == 0
    for said in refused.stderr, program.stderr():
        (line,) = said.splitlines()
        assert line.startswith("vramcap: ") and cause in line


def overwrite(path, offset, contents):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(contents)


def move_behind_symlink(path):
    target = path.rename(path.parents[2] / "moved")
    path.symlink_to(target)


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def replace_folder_with_file(path):
    shutil.rmtree(path.parent)
    path.parent.write_text("notes")


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


DAMAGE = {
    "empty": (lambda path: os.truncate(path, 0), "truncated"),
    "truncated": (lambda path: os.truncate(path, 8192), "truncated"),
    "garbage": (lambda path: overwrite(path, 0, random.Random(1).randbytes(MIB)), "damaged"),
    "garbled": (lambda path: overwrite(path, 16, random.Random(1).randbytes(MIB)), "damaged"),
    "newer": (lambda path: overwrite(path, 8, struct.pack("<Q", 99)), "format version 99"),
    "symlink": (move_behind_symlink, "is a symlink"),
    "symlinked folder": (lambda path: move_behind_symlink(path.parent), "is a symlink"),
    "fifo": (replace_with_fifo, "not a regular file"),
    "file for folder": (replace_folder_with_file, "not a group's folder"),
    "foreign file": (lambda path: path.rename(path.with_name("notes")), "not vramcap's"),
    "open to others": (lambda path: path.chmod(0o666), "written by other users"),
    "another user's": (give_away, "another user"),
}


@pytest.mark.parametrize("flaw", DAMAGE)
def test_flawed_state_is_refused(bench, flaw):
    damage, cause = DAMAGE[flaw]
    bench.state_dir = bench.folder / "volume/state"
    bench.configure(group="team", limit="1GiB", state_dir=bench.state_dir)
    kill(bench.capped())
    (path,) = (bench.state_dir / "team").iterdir()
    damage(path)
    assert_nothing_runs(bench, cause)
    health = bench.vramcap("health", "team")
    assert health.returncode == 1
    assert ("no such group" if flaw == "foreign file" else cause) in health.stdout


@pytest.mark.parametrize(
    ("options", "cause"), [("ro", "Read-only file system"), ("size=16k", "No space left")]
)
def test_an_unusable_state_dir_is_refused(bench, options, cause):
    bench.configure(group="team", limit="1GiB").state_dir.mkdir()
    mount = f'mount -t tmpfs -o {options} none "$VRAMCAP_STATE_DIR" && exec "$@"'
    assert_nothing_runs(bench, cause, unshared(bench, "--mount", "sh", "-c", mount, "sh"))


def test_a_low_file_size_limit_is_an_error_and_no_signal(bench):
    bench.configure(group="team", limit="1GiB")
    assert_nothing_runs(bench, "ulimit -f", ["sh", "-c", 'ulimit -f 8192 && exec "$@"', "sh"])


def test_a_file_in_place_of_the_state_dir_is_refused(bench):
    bench.configure(group="team", limit="1GiB").state_dir.touch()
    assert_nothing_runs(bench, "not a folder")


@pytest.mark.parametrize("name", ["../x", "a//b", ".", "a\"b'c\nd", "\x1b[2J", "x" * 129])
def test_a_bad_name_is_refused(bench, name):
    for command in ["status"], ["top"], ["health"], ["set", "--limit", "1G"], ["env", "--group"]:
        refused = bench.vramcap(*command, name)
        assert refused.returncode == 125
        assert "ENV_FAILED" in refused.stdout if "env" in command else refused.stdout == ""
        assert "a group's name is" in refused.stderr
        assert refused.stderr.removesuffix("\n").isprintable()
    assert_nothing_runs(bench.configure(group=name, limit="1GiB"), "a group's name is")
    assert not bench.state_dir.exists() and not (bench.folder / "x").exists()
