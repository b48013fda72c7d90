"""Health is not green for a server that has died, or that is about to."""

import itertools
import re

import pytest
from support import MIB, ROOT, VRAMCAP, wait_until
from support.cards import LINUX, every_kind
from support.clients import pytorch
from support.groups import get, kill, serving
from support.jobs import job


def healthz(server, query=""):
    return get(server.port, f"/healthz{query}")[0]


@every_kind
def test_a_group_whose_server_has_died_is_unhealthy_by_name(bench, kind):
    launcher = kind.set_up(bench).start(VRAMCAP, "run", "--group", "llm", "--limit", "4GiB", "--")
    launcher.pid()
    with serving(bench) as server:
        assert healthz(server, "?group=llm") == 200
        kill(bench.capped(group="llm"))
        said = bench.vramcap("health", "llm")
        assert said.returncode == 1 and "has ended" in said.stdout
        assert (healthz(server, "?group=llm"), healthz(server)) == (503, 200)
        bench.capped(group="llm")
        assert healthz(server, "?group=llm") == 200


@pytest.mark.parametrize("later", [[], ["hold=2", "hold=2"]], ids=["dies of it", "works on"])
def test_a_worker_that_dies_of_a_refusal_is_missed_until_another_comes(bench, later):
    bench.configure(group="llm", limit="1GiB").capped().alloc(64 * MIB)
    bench.vramcap("run", "--", *job("probe=2000", *later, "exit=1"))
    said = bench.vramcap("health", "llm")
    is_lost = "ended after it was refused 1.95 GiB" in said.stdout
    assert (said.returncode, is_lost) == (not later, not later), said.stdout
    bench.capped()
    assert bench.vramcap("health", "llm").returncode == 0


def test_every_probe_of_the_examples_names_its_group():
    text = "".join(it.read_text() for it in ROOT.glob("examples/deploy/*.*") if it.suffix != ".md")
    probes = re.findall(r"vramcap,? health,? ([^\s,]+)|/healthz(\S*)", text)
    assert probes and all(re.match(r"[\w{]|\?group=", name + query) for name, query in probes)


@pytest.mark.clients
def test_full_within_warns_of_a_pytorch_leak_before_it_fails(bench):
    def health(*flags):
        return bench.vramcap("health", "train", *flags)

    flags = "--simulate", LINUX.card, "--group", "train", "--limit", "8GiB"
    torch = pytorch(LINUX.set_up(bench), *flags)
    assert torch.hold("model", 2048 * MIB)
    assert health("--full-within", "10m").returncode == 0
    steps = itertools.count()

    def leak_and_ask():
        assert torch.hold(next(steps), 4 * MIB)
        return "will reach the limit of 8 GiB" in health("--full-within", "1h").stdout

    wait_until(leak_and_ask)
    assert health().returncode == health("--full-within", "0.001").returncode == 0
    wait_until(lambda: health("--full-within", "1h").returncode == 0)
