"""`env`, and the deployment examples that can be run on the simulated card."""

import os
import shlex
import shutil
from itertools import pairwise

import pytest
from support import DEPS, GIB, MIB, ROOT, VRAMCAP
from support.cards import LINUX
from support.compile import FIXTURES
from support.groups import assert_room, background, fixture, only_group, used

DEPLOY = ROOT / "examples/deploy"
AWKWARD = 'it\'s "100%" $HOME `id` \\ ;\n*'


def env(bench, form, *flags):
    printed = bench.vramcap("env", "--format", form, *flags)
    assert printed.returncode == 0, printed.stderr
    return printed.stdout


def values_after(flag, words):
    return [value for word, value in pairwise(words) if word == flag]


def test_sh_output_caps_a_program(bench):
    state_dir = bench.folder / AWKWARD
    exports = env(bench, "sh", "--group", "team", "--limit", "0=25%", "--state-dir", state_dir)
    program = bench.start("sh", "-c", f'{exports}\nexec "$@"', "sh").use()
    assert_room(program, 3 * GIB)
    assert (state_dir / "team").is_dir()


def test_sh_output_keeps_other_preloads_and_can_be_applied_twice(bench):
    script = 'eval "$("$0" env)"; eval "$("$0" env)"; echo "$LD_PRELOAD"'
    shell = bench.execute(
        "sh", "-c", script, VRAMCAP, env=bench.environment(LD_PRELOAD="libm.so.6")
    )
    assert shell.stdout == f"libm.so.6:{bench.preload}\n"


def test_a_library_in_a_temporary_folder_gets_a_warning(bench):
    data = bench.folder / "data"
    lasting = bench.vramcap("env", env=bench.environment(XDG_DATA_HOME=data))
    assert f"LD_PRELOAD='{data}/vramcap/" in lasting.stdout and lasting.stderr == ""
    temporary = bench.vramcap("env", env=bench.environment(XDG_DATA_HOME=data, TMPDIR=data))
    assert "set XDG_DATA_HOME" in temporary.stderr


def test_systemd_output_escapes_what_systemd_would_expand(bench):
    lines = env(bench, "systemd", "--limit", "75%", "--log-file", f"/{AWKWARD}").splitlines()
    assert lines == [
        "[Service]",
        f'ExecStartPre=test -r "{bench.library}"',
        f'Environment="LD_PRELOAD={bench.preload}"',
        'Environment="VRAMCAP_LIMIT=75%%"',
        f'Environment="VRAMCAP_STATE_DIR={bench.state_dir}"',
        r'''Environment="VRAMCAP_LOG_FILE=/it's \"100%%\" $HOME `id` \\ ;\u000a*"''',
    ]


def test_a_container_is_not_given_the_whole_machine(bench):
    refused = bench.vramcap("env", "--format", "docker", "--report", "/report.json")
    assert refused.returncode == 125 and "cannot mount /" in refused.stderr
    assert "/dev/shm" not in env(bench, "docker", "--limit", "1GiB")


def test_arguments_that_need_quotes_say_so(bench):
    printed = bench.vramcap("env", "--format", "mpirun", "--log-file", f"/var/{AWKWARD}")
    assert "eval" in printed.stderr
    assert f"VRAMCAP_LOG_FILE=/var/{AWKWARD}" in values_after("-x", shlex.split(printed.stdout))


@pytest.mark.parametrize("form", ["mpirun", "systemd"])
def test_declared_groups_reach_a_process_that_has_no_file(bench, form):
    config = bench.folder / "config.toml"
    config.write_text('[group.team]\nlimit = "2GiB"\n[group."team/a"]\nadvertise = "1GiB"')
    printed = env(bench, form, "--group", "team/a", "--config", config)
    config.unlink()
    lines = [it[13:-1] for it in printed.splitlines() if it.startswith("Environment=")]
    program = bench.start("env", *values_after("-x", printed.split()), *lines).use()
    assert program.info()[1] == GIB
    assert_room(program, 2 * GIB)


def test_mpirun_arguments_from_inside_a_run_need_no_quotes(bench):
    outer = ["run", "--limit", "1GiB", "--spill", "1GiB", "--"]
    printed = bench.vramcap(*outer, VRAMCAP, "env", "--format", "mpirun")
    assert "VRAMCAP_ENCLOSING" in values_after("-x", printed.stdout.split())
    assert printed.stderr == ""


def test_status_and_doctor_name_a_member_with_another_versions_library(bench):
    LINUX.set_up(bench).capped(group="new")
    assert bench.vramcap("status").stderr == ""
    old = bench.folder / "libvramcap.so"
    old.write_bytes(bench.library.read_bytes() + b"\0")
    member = bench.start(env=bench.environment(LD_PRELOAD=old, group="service")).use()
    said = f'(pid {member.pid()}) runs with "{old}", which is older or newer'
    assert said in bench.vramcap("status").stderr and said in bench.vramcap("doctor").stdout
    old.unlink()
    assert f'runs with "{old} (deleted)", which is older' in bench.vramcap("status").stderr


def test_a_library_that_was_written_out_twice_is_not_another_versions(bench):
    own = bench.folder / bench.library.parent.name / "libvramcap.so"
    own.parent.mkdir()
    own.write_bytes(bench.library.read_bytes())
    bench.start(env=bench.environment(LD_PRELOAD=own, group="service")).use()
    own.unlink()
    assert bench.vramcap("status").stderr == ""


def stand_in(bench, name, script):
    """Puts a script of that name, and vramcap, first on the PATH."""
    path = bench.folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    bench.configure(PATH=f"{bench.folder}:{VRAMCAP.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("pids", ["own", "host"])
def test_the_triton_example_outlasts_its_launcher(bench, pids):
    grab = fixture(bench, "grab")
    stand_in(bench, "python3", f'"{grab}" done & "{grab}" done &')
    bench.configure(sim_cards="a100", sim_nvml_pids=pids)
    with background(bench, DEPLOY / "triton.sh", "models") as server:
        assert all(server.stdout.readline() for _ in range(2))
        (device,) = only_group(bench)["devices"]
        assert device["limit"] - 64 * MIB < used(bench) <= device["limit"]
        shares = [round(100 * device[it] / device["real_total"]) for it in ("limit", "total")]
        assert shares == [95, 85]
        assert bench.vramcap("health", "triton").returncode == 0
        assert server.poll() is None
        (bench.folder / "done").touch()
        assert server.wait(30) == 0


def test_the_kai_example_turns_the_pods_portion_into_its_limit(bench):
    stand_in(bench, "unused", "")
    assert "GPU_PORTION" in bench.execute(DEPLOY / "kai.sh", "true").stderr
    program = bench.configure(sim_cards="a100", GPU_PORTION="0.25").start(DEPLOY / "kai.sh").use()
    assert_room(program, 81_152 * MIB // 4 - program.figure("used"))


@pytest.mark.clients
def test_the_jupyter_kernelspec_gives_its_notebooks_one_budget(bench):
    kernels = bench.folder / "jupyter/kernels/vramcap"
    kernels.mkdir(parents=True)
    shutil.copy(DEPLOY / "kernel.json", kernels)
    path = f"{DEPS / 'jupyter/bin'}:{VRAMCAP.parent}:{os.environ['PATH']}"
    LINUX.set_up(bench, PATH=path, JUPYTER_PATH=bench.folder / "jupyter", PYTHONPATH=ROOT / "tests")
    done = bench.execute(DEPS / "jupyter/bin/python", FIXTURES / "clients/notebooks.py")
    assert done.stdout.split() == ["ok", "OutOfMemory", "KeyboardInterrupt", "ok"], done.stderr
    assert bench.judge.figure("peak") == 7 * GIB + 2 * LINUX.context
