"""Spill under real programs, on the simulated card."""

import pytest
from support import GIB, MIB
from support.clients import ALLOCATORS, FIXTURES, pytorch, triton

pytestmark = pytest.mark.clients
CARD = "--simulate", "24GiB"
TRAIN = f"import runpy; optimizer = runpy.run_path({str(FIXTURES / 'train.py')!r})['train']()"


@pytest.fixture
def bench(bench):
    return bench.configure(sim_cards="24GiB")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_trains_a_model_larger_than_its_limit(bench, allocator):
    limit, segment = 512 * MIB, 64 * MIB

    def train(*flags):
        torch = pytorch(
            bench, *CARD, *flags, allocator=allocator, sim_dir=bench.folder / str(len(flags))
        )
        torch.python("""
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, False, device="cuda") for _ in range(10)))
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(16, 4096, device="cuda")).sum().backward()
    optimizer.step()
    torch.cuda.synchronize()
""")
        return torch.figure("peak"), torch.figure("host_peak")

    need, _ = train()
    on_card, on_host = train("--limit", limit, "--spill", "4GiB")
    assert need > 3 * limit and on_card <= limit
    assert abs(on_host - (need - limit)) <= segment


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_spills_nothing_that_its_cache_can_make_room_for(bench, allocator):
    flags = "--limit", "4GiB", "--spill", "4GiB", "--group", "g"
    torch = pytorch(bench, *CARD, *flags, allocator=allocator)
    assert all(torch.hold(name, GIB) for name in range(3))
    torch.python("held.clear(); torch.cuda.synchronize()")
    assert torch.hold("large", 3 * GIB)
    torch.drop("large")
    torch.python(TRAIN)
    assert torch.figure("host_peak") == 0
    assert '"refusals": 0' in bench.vramcap("status", "--json").stdout


def test_triton_starts_with_a_pool_above_its_limit_when_it_is_shown_the_spill(bench):
    flags = "--limit", "4GiB", "--spill", "4GiB", "--show-spill"
    with triton(bench, *CARD, *flags, pool=6 * GIB) as server:
        pinned_pool = 256 * MIB
        assert bench.judge.figure("used") == 4 * GIB
        assert bench.judge.figure("host") == 2 * GIB + pinned_pool
        assert server.leak(64 * MIB)[0] == 200
