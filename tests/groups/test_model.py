"""The library and the command, held to a model of the one rule on random trees of groups.

Members come, take memory and are killed; limits and reserves are set; a policy is written midway;
and some members change user. VRAMCAP_TEST_SEEDS runs more seeds.
"""

import os
import random

import pytest
from support import MIB, wait_until
from support.cards import KINDS
from support.machine import Machine
from support.processes import children, has_ended
from support.program import OUT

SEEDS = range(int(os.environ.get("VRAMCAP_TEST_SEEDS", "1")))
NAMES = ["a", "b", "a/x", "a/y", "b/x", "a/x/p", "a/x/q"]
ROOT = ""


def parent(name):
    return name.rpartition("/")[0]


def lineage(name):
    return [name, *lineage(parent(name))] if name else [ROOT]


class Model:
    """Sizes are MiB."""

    def __init__(self, card):
        self.limits, self.reserves, self.held = {ROOT: card}, {}, {}

    def use(self, name):
        return sum(held for (group, _), held in self.held.items() if name in lineage(group))

    def weight(self, name):
        promised = max(self.inside(name), self.reserves.get(name, 0))
        return max(self.use(name), min(promised, self.limit(name)))

    def limit(self, name):
        return self.limits.get(name, 1 << 30)

    def inside(self, name):
        own = sum(held for (group, _), held in self.held.items() if group == name)
        return own + sum(self.weight(it) for it in NAMES if parent(it) == name)

    def grants(self, group, size):
        before = {name: self.inside(name) for name in lineage(group)}
        self.held[group, "request"] = size
        fits = all(
            self.use(name) <= self.limit(name) and self.inside(name) <= max(self.limit(name), was)
            for name, was in before.items()
        )
        del self.held[group, "request"]
        return fits

    def grants_reserve(self, group, size):
        """To the rule that is a request for what the group does not weigh yet."""
        more = size - self.inside(group)
        is_possible = size <= min(map(self.limit, lineage(group)))
        is_less = size <= self.reserves.get(group, 0)
        return is_possible and (is_less or more <= 0 or self.grants(group, more))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_rule_decides_every_request(bench, kind, seed):
    chance, kind = random.Random(f"{kind}{seed}"), KINDS[kind]
    machine, context = Machine(kind.set_up(bench, sim_desktop=0)), kind.context // MIB
    bench.judge.ok("cuInit", 0)
    model = Model(bench.judge.ok("cuDeviceTotalMem_v2", OUT, 0) // MIB)
    members, answers = {}, []

    def join(group):
        change = chance.choice(["", "setpriv --reuid 1234"])
        asker = machine.start(f"exec vramcap run --group {group} -- {change} ask")
        print(0, file=asker.process.stdin, flush=True)
        is_granted, key = bool(asker.process.stdout.readline()), (group, asker.process.pid)
        assert is_granted == model.grants(group, context), (asker.stderr(), vars(model))
        if is_granted:
            members[key], model.held[key] = asker, context
        else:
            asker.process.wait()

    def take(group):
        for key in [key for key in members if key[0] == group][:1]:
            most = max(it for it in range(0, 13_000, 50) if it == 0 or model.grants(group, it))
            size = chance.choice([most + 50, most // 100 * 50 or 50, most or 50, 100])
            answers.append(model.grants(group, size))
            assert members[key].gets(size) == answers[-1], (group, size, vars(model))
            model.held[key] += size * answers[-1]

    def kill(group):
        for key in [key for key in members if key[0] == group][:1]:
            asker = members.pop(key)
            tree = children(asker.process.pid)
            asker.process.kill()
            # One that has changed user outlives its `run`.
            asker.finish()
            del model.held[key]
            # The card has a dying member's memory back before the ledger does.
            wait_until(lambda tree=tree: all(map(has_ended, tree)))
            wait_until(lambda: bench.judge.figure("used") == model.use(ROOT) * MIB)

    def change(group):
        limit, reserve = (chance.choice([None, chance.randrange(2, 80) * 100]) for _ in range(2))
        limit = limit or (None if reserve else 12_000)
        flags = f"--limit {limit}MiB " * bool(limit) + f"--reserve {reserve}MiB" * bool(reserve)
        before = dict(model.limits)
        model.limits |= {group: limit} if limit else {}
        is_granted = not reserve or model.grants_reserve(group, reserve)
        done = machine.shell(f"vramcap set {group} {flags}")
        assert (done.returncode == 0) == is_granted, (group, flags, done.stderr, vars(model))
        if not is_granted:
            model.limits = before
        elif reserve:
            model.reserves[group] = reserve

    # These keep each group alive, and the first measures a context for everybody.
    for name in NAMES:
        keeper = machine.start(f"vramcap run --group {name} -- sh -c 'echo; read -r _'")
        keeper.process.stdout.readline()
    join("a")
    for step in range(150):
        if step == 75:
            machine.append("vramcap/config.toml", '[user.root]\nlimit = "9000MiB"')
            machine.shell("vramcap run -- true", check=True)
            model.limits[ROOT] = 9000
        chance.choices([join, take, kill, change], [4, 8, 3, 3])[0](chance.choice(NAMES))
        assert bench.judge.figure("used") == model.use(ROOT) * MIB
    assert min(answers.count(True), answers.count(False)) >= 3
