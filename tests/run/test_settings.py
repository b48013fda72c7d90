"""Settings as a program meets them, and what the library says."""

import pytest
from support import GIB, MIB, OUT_OF_MEMORY
from support.machine import PRELOAD, Machine
from support.program import OUT


def write_config(bench, text, encoding="utf-8"):
    path = bench.folder / ".config/vramcap/config.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding=encoding)
    return path


def test_flag_over_variable_over_file(bench):
    write_config(bench, 'limit = "6GiB"\r\n', "utf-16")
    assert bench.capped().info()[1] == 6 * GIB
    assert bench.capped(limit="").info()[1] == 6 * GIB
    assert bench.capped(limit="none").info()[1] == 12 * GIB
    bench.configure(limit="5G")
    assert bench.capped().info()[1] == 5 * GIB
    assert bench.under_run("--limit", "7.5 gib").info()[1] == 7680 * MIB


def test_a_device_table_overrides_the_top_level(bench):
    path = write_config(bench, 'limit = "6GiB"\n[device.1]\nlimit = "25%"\n')
    path = path.rename(bench.folder / "other.toml")
    program = bench.configure(sim_cards="12GiB,8GiB").under_run("--config", path)
    assert [program.ok("cuDeviceTotalMem_v2", OUT, n) for n in (0, 1)] == [6 * GIB, 2 * GIB]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("limit", "8", "needs a unit"),
        ("limit", "1,5G", "comma"),
        ("limit", "-1G", "negative"),
        ("limit", "0", "none"),
        ("headroom", "99999999999G", "too large"),
        ("spill", "50%", "host memory"),
        ("managed", "maybe", "charge, ignore"),
        ("group", "a\n\x1b[2Jb", "name"),
        ("config", "/no/such.toml", "No such file"),
        ("report", "/no/such/report.json", "No such file"),
    ],
)
def test_a_bad_setting_fails_closed_with_one_line(bench, key, value, cause):
    environment = bench.environment(preload=True, **{key: value})
    program = bench.start(env=environment)
    assert program.code("cuInit", 0) != 0
    assert program.code("cuInit", 0) != 0
    assert program.try_alloc(MIB) != 0
    refused = bench.vramcap("run", f"--{key}={value}", "--", "touch", "started")
    assert refused.returncode == 125 and not (bench.folder / "started").exists()
    for said in (program.stderr(), refused.stderr):
        assert said.startswith("vramcap:") and key in said and cause in said
        assert said.count("\n") == 1 and "\x1b" not in said
    bystander = bench.execute("echo", "hello", env=environment)
    assert (bystander.returncode, bystander.stdout, bystander.stderr) == (0, "hello\n", "")


def test_misspelt_names_are_refused_with_the_nearest(bench):
    refused = bench.vramcap("run", "--", "true", env=bench.environment(limt="4GiB"))
    assert refused.returncode == 125 and "VRAMCAP_LIMIT" in refused.stderr
    write_config(bench, 'hedroom = "1GiB"')
    assert '"headroom"' in bench.vramcap("run", "--", "true").stderr


OUT_OF_REACH = {
    "link to nothing": ("ln -s /gone vramcap/config.toml", "symlink to nothing"),
    "folder linked to nothing": ("rmdir vramcap; ln -s /gone vramcap", "symlink to nothing"),
    "loop": ("ln -s config.toml vramcap/config.toml", "Too many levels"),
    "closed file": ("install -m 0 /dev/null vramcap/config.toml", "Permission denied"),
    "closed folder": ("touch vramcap/config.toml; chmod 0 vramcap", "Permission denied"),
    "folder for file": ("mkdir vramcap/config.toml", "Is a directory"),
    "file for folder": ("rmdir vramcap; touch vramcap", "Not a directory"),
}


def test_a_settings_file_that_is_out_of_reach_fails_closed(bench):
    machine = Machine(bench)
    for folder, owner in ("/home/bob/.config", "bob"), ("/etc", None):
        for name, (script, cause) in OUT_OF_REACH.items():
            machine.shell(f"mkdir -p {folder}/vramcap; cd {folder}; {script}", owner, check=True)
            for command in "vramcap run -- ask", f"LD_PRELOAD={PRELOAD} ask":
                done = machine.shell(f"echo 2 | {command}", "bob")
                assert done.returncode != 0 and not done.stdout.startswith("1"), (folder, name)
                assert f"{folder}/vramcap/config.toml" in done.stderr and cause in done.stderr
            machine.shell(f"rm -r {folder}/vramcap", check=True)


@pytest.mark.parametrize("home", ["/home/alice", "/nonexistent", "/dev/null"])
def test_a_home_that_is_not_the_users_holds_no_settings(bench, home):
    command = f"echo 2 | HOME={home} VRAMCAP_LIMIT=1GiB LD_PRELOAD={PRELOAD} ask"
    assert Machine(bench).shell(command, "bob").stdout == "1 1024\n"


def test_an_oversized_config_is_refused(bench):
    write_config(bench, "#" * (MIB + 1))
    assert "larger than 1 MiB" in bench.vramcap("run", "--", "true").stderr


def test_a_limit_for_a_card_that_is_not_there_is_said_aloud(bench):
    assert "limit names device 3" in bench.capped(limit="3=4GiB").stderr()


def test_a_repeated_refusal_is_said_once(bench):
    program = bench.capped(limit="1GiB")
    program.alloc(MIB)
    assert program.stderr() == ""
    assert {program.try_alloc(2 * GIB) for _ in range(50)} == {OUT_OF_MEMORY}
    assert program.stderr() == "vramcap: refused 2 GiB on device 0: 2 MiB of 1 GiB in use\n"
    for size in range(3, 50):
        program.try_alloc(size * GIB)
    assert program.stderr().count("\n") == 5


def test_the_log_goes_where_it_is_sent(bench):
    log = bench.folder / "a log"
    for level in ("off", "debug"):
        program = bench.capped(limit="1GiB", log=level, log_file=log)
        assert {program.try_alloc(2 * GIB) for _ in range(3)} == {OUT_OF_MEMORY}
        assert program.stderr() == ""
    assert log.read_text().count("refused 2 GiB") == 3
