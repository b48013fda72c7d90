"""Docker, whose daemon is root's, used by a member of its group."""

import re
import shutil

import pytest
from containers.test_engines import *
from containers.test_engines import HOLDS, POLICY, used
from support import ROOT, wait_until
from support.host import whole_host
from support.images import Engine, import_image, unpacked


@pytest.fixture
def engine(bench, cards):
    with whole_host(bench.configure(sim_cards=cards, sim_nvml_pids="host")) as host:
        host.start_docker()
        yield Engine(host, "docker", "alice", "--gpus all")


@pytest.mark.parametrize("way", ["under_run", "with_env"])
def test_a_container_that_always_restarts_comes_back_capped(engine, way):
    host, command = engine.machine, getattr(engine, way)
    host.must(
        f"{command('--group g --limit 2GiB', '-d --name kept --restart always')} {HOLDS}", "alice"
    )

    def assert_capped():
        wait_until(lambda: used(engine) == 1024)
        another = engine.start("docker exec -i kept ask")
        assert another.ask(1026) == (False, 2048) and another.gets(512)
        assert "vramcap" not in engine.shell("docker logs kept").stderr
        assert engine.groups() == {"g": 1536}

    # logind empties her part of /dev/shm at each logout.
    wait_until(lambda: used(engine) == 1024)
    host.must("touch /dev/shm/hers", "alice")
    wait_until(lambda: host.shell("test -e /dev/shm/hers").returncode)
    assert engine.groups() == {"g": 1024}
    assert not engine.start("vramcap run --group g -- ask").gets(1026)
    host.must("docker restart kept")
    assert_capped()
    host.reboot()
    assert_capped()


def test_a_container_with_no_rights_over_files_is_in_the_job(engine):
    engine.machine.write_policy(POLICY)
    flags = "-i --rm --cap-drop ALL --read-only --ipc host"
    assert engine.start(f"{engine.under_run('--group g', flags)} ask").ask(4096) == (True, 6144)
    assert engine.groups() == {"g": 4096}


def test_the_docker_example_gives_its_containers_one_budget(engine):
    shutil.copy(ROOT / "examples/deploy/docker.sh", engine.machine.bench.folder / "local/bin")
    import_image(engine.machine, "docker", "alice", "plain")
    assert engine.start("docker.sh -i plain ask").ask(6144) == (True, 8192)
    second = engine.start("docker.sh -i plain ask")
    assert not second.gets(2050) and second.gets(2048)


def test_the_first_recipe(engine):
    (line,) = re.findall(
        r"(?m)^vramcap run .* docker run .*", (ROOT / "docs/recipes.md").read_text()
    )
    root = engine.machine.bench.folder / unpacked(engine.machine, "glibc").removeprefix("/usr/")
    (root / "bin/tritonserver").write_text("#!/bin/sh\necho 10240 | ask\n")
    (root / "bin/tritonserver").chmod(0o755)
    import_image(engine.machine, "docker", "alice", "plain")
    assert engine.machine.must(line.replace("IMAGE", "plain"), "alice") == "0 8192\n"
