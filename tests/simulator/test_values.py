"""The values that the Python hook works out for PyTorch, and what it says of those it makes up."""

import pytest
from support.clients import PYTORCH, pytorch, under_run

pytestmark = pytest.mark.clients

# `a` is a matrix of whole numbers, and `flags` is `a > 2`.
EXPRESSIONS = [
    "a * 2 - 1",
    "a.t().contiguous()",
    "(a % 3 == 0).long().cumsum(-1)",
    "a[flags]",
    "a[:, -1] // 2",
    "a.masked_fill(flags, -1).max(0).values",
    "torch.where(flags, a, 7).sum()",
    "torch.cat([a, a.flip(0)], 1)",
    "torch.isin(a, a[0]).any(1) | ~flags.all(1)",
    "torch.arange(5, device=a.device).float() / 4",
    "a.clone().index_put_((flags,), a[0, 0])",
    "a.gather(1, a.argsort(dim=1, stable=True))",
    "a.unique(return_counts=True)[1]",
    "a.flatten().bincount()",
    "a[0].repeat_interleave(a[1])",
    "flags.nonzero()",
    # PyTorch compiles this one as it runs.
    "a[1].prod()",
    "a[:0].nonzero()",
    "a.masked_select(flags)",
    "a.masked_scatter(flags, a.flip(1))",
    "a.take(a[0]).index_fill(0, a[0, 1:2], 9).index_add(0, a[0, 3:], a[1, :1])",
    "torch.bucketize(a, a[0].sort().values).count_nonzero(1)",
    # A number keeps its precision, whatever the tensor's type.
    "(a.double() * 10 * 0.7).long()",
    "a.double() + 1700000000.5",
    "a.double() % 0.7",
    "a.double().copy_(0.7)",
    "a.to(torch.uint8) / 256",
    "a.half() * 1024 / 65536",
    "0.1 - a.double()",
    "torch.tensor(torch.equal(a, a + 0))",
]
TRAINING = """
import torch
model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda()
words = torch.nn.Embedding(1000, 256).cuda()
for _ in range(3):
    ids = torch.randint(1000, (8, 128)).cuda()
    with torch.autocast("cuda"):
        model(words(ids), src_key_padding_mask=ids == 0).float().mean().backward()
counts = torch.cuda.memory_stats()
print(counts["allocated_bytes.all.peak"], counts["allocated_bytes.all.allocated"])
"""


def test_whole_numbers_are_right_and_made_up_numbers_are_said_to_be(bench):
    torch = pytorch(bench, "--simulate", "12GiB")
    torch.python("""
def on(device, expression):
    a = torch.tensor([[3, 0, 5, 1], [2, 4, 1, 3], [0, 6, 2, 2]]).to(device)
    return eval(expression, {"torch": torch, "a": a, "flags": a > 2}).tolist()
""")
    for expression in EXPRESSIONS:
        on_cpu = torch.value(f"on('cpu', {expression!r})")
        assert torch.value(f"on('cuda', {expression!r})") == on_cpu, expression
    assert torch.stderr() == ""

    torch.python("scores = torch.randn(4, 2000, device='cuda').softmax(-1)")
    assert torch.value("[scores.sum().item(), bool(scores.isfinite().all())]") == [1, True]
    assert all(0 < pick < 1999 for pick in torch.value("scores.argmax(-1).tolist()"))
    [read] = torch.stderr().splitlines()
    assert "read a value that no kernel computed" in read
    assert torch.value("len(scores[scores > 0.5])") == 8000
    assert "size came from values that no kernel computed" in torch.stderr().splitlines()[1]

    # A new tensor gets the block of the last one, as the result of any kernel of a library does.
    torch.python("""
def left_over(dtype):
    address = torch.full((4,), -7, dtype=dtype).cuda().data_ptr()
    tensor = torch.empty(4, dtype=dtype, device="cuda")
    assert tensor.data_ptr() == address
    pinned = torch.empty(4, dtype=dtype, pin_memory=True).copy_(tensor, non_blocking=True)
    return [tensor.tolist(), pinned.tolist(), tensor[::2].to("cpu", torch.float64).tolist()]

class Borrowed:
    owner = torch.arange(4).cuda()
    __cuda_array_interface__ = owner.__cuda_array_interface__
""")
    assert torch.value("left_over(torch.int64)") == [[0] * 4, [0] * 4, [0] * 2]
    assert torch.value("left_over(torch.float32)") == [[1] * 4, [1] * 4, [1] * 2]
    assert torch.value("torch.as_tensor(Borrowed()).tolist()") == [0, 1, 2, 3]


def test_working_out_values_changes_no_allocation(bench):
    """With -E, Python ignores PYTHONPATH, and so runs without the hook."""
    hooked, plain = (
        bench.execute(
            *under_run("--simulate", "12GiB"), PYTORCH, *flags, "-c", TRAINING, check=True
        )
        for flags in ([], ["-E"])
    )
    assert hooked.stdout == plain.stdout and int(plain.stdout.split()[0]) > 0


def test_what_cannot_run_is_replaced_or_explained_before_its_traceback(bench):
    script = """
import torch
signal = torch.ones(8, 64, device="cuda", requires_grad=True)
spectrum = torch.fft.rfft(signal)
spectrum.real.sum().backward()
print(*spectrum.shape, *signal.grad.shape)
signal.to_sparse_csr() @ signal.t()
"""
    ran = bench.execute(*under_run("--simulate", "12GiB"), PYTORCH, "-c", script)
    assert (ran.returncode, ran.stdout) == (1, "8 33 8 64\n")
    replaced, explained = [it for it in ran.stderr.splitlines() if it.startswith("vramcap")][:2]
    assert "cuFFT cannot run" in replaced and "-cudart" not in explained
    assert "(libcusparse.so" in explained and "run that step on the CPU" in explained


def test_convolutions_solvers_and_weights_take_what_the_manual_says(bench):
    torch = pytorch(bench, "--simulate", "12GiB")
    torch.python("""
def peak(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    held["result"] = work()
    return (torch.cuda.max_memory_allocated() - before) >> 20

def resident():
    return int(open("/proc/self/statm").read().split()[1]) >> 8

layer = torch.nn.Conv2d(256, 256, 3, padding=1).cuda().half()
image = torch.empty(1, 256, 1024, 1024, device="cuda", dtype=torch.half, requires_grad=True)
gradient = torch.empty_like(image)
""")
    # The output or the input's gradient, and a workspace of that size. The weights' takes 1 MiB.
    assert torch.value("peak(lambda: layer(image))") == 512 + 512
    assert torch.value("peak(lambda: held['result'].backward(gradient))") == 512 + 512 + 1
    assert torch.value("[list(it.grad.shape) for it in layer.parameters()]")[1] == [256]
    last = "layer(image.detach().to(memory_format=torch.channels_last)).stride(1)"
    assert torch.value(last) == 1

    torch.python("matrix = torch.tensor([[2.0, 0], [0, 4]]).cuda()")
    assert torch.value("torch.linalg.solve(matrix, matrix.sum(0) * 3).tolist()") == [3, 3]
    torch.python("""
noise = torch.nn.init.orthogonal_(torch.empty(64, 64, device="cuda"))
for name in "inv det slogdet cholesky svd eigh eig eigvals pinv lu lu_factor".split():
    getattr(torch.linalg, name)(noise)
torch.linalg.solve(noise, noise[0]), torch.linalg.lstsq(noise, noise), noise.cholesky_solve(noise)
""")
    assert torch.stderr().count("cuSOLVER cannot run") == 1

    torch.python("weights = torch.ones(16 << 20); before = resident()")
    torch.python("held['weights'] = [weights.cuda() for _ in range(16)]")
    assert torch.value("resident() - before") < 64


def test_a_script_may_trace_its_model_or_name_a_method_of_nvidias(bench):
    torch = pytorch(bench, "--simulate", "12GiB")
    torch.python("""
image = torch.empty(1, 3, 8, 8, device="cuda")
traced = torch.jit.trace(torch.nn.Conv2d(3, 4, 3).cuda(), image, check_trace=False)
""")
    assert torch.value("list(traced(image.repeat(2, 1, 2, 2)).shape)") == [2, 4, 14, 14]

    torch.python("matrix = torch.tensor([[2.0, 0], [0, 4]]).cuda()")
    assert torch.value("torch.linalg.svd(matrix, driver='gesvd').S.tolist()") == [4, 2]
    assert torch.value("torch.linalg.svdvals(matrix, driver='gesvdj').tolist()") == [4, 2]

    torch.python("""
from torch.nn.attention import SDPBackend, sdpa_kernel
heads = torch.empty(1, 2, 128, 64, device="cuda", dtype=torch.half)
torch.backends.cuda.enable_flash_sdp(False)
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
""")
    assert "own fused attention stood in" in torch.stderr()
    enabled = "[getattr(torch.backends.cuda, it + '_sdp_enabled')() for it in ('flash', 'math')]"
    assert torch.value(enabled) == [False, True]


# `x` is a matrix of numbers that no kernel computed, and `ids` one of true whole numbers.
CHECKS = {
    "x.isfinite().all()": True,
    "x.isnan().any()": False,
    "(x == x).all(-1).all()": True,
    "(x > 0).clone().t().contiguous().long().min()": 1,
    "(x > 0).sum() == x.numel()": True,
    "(x > 0).cpu().all()": True,
    "torch.cat([x > 0, x < 2]).flip(0).all()": True,
    "(x > 0).logical_and_(x < 0).any()": False,
    "(x > 0).masked_fill_(x > 0, False).any()": False,
    "torch.where(x > 0, 7, 3).max()": 7,
    "((x > 0) & (ids[0] >= 0)).all()": True,
    "torch.ones_like(x, dtype=torch.bool).all()": True,
    "torch.tensor(len(x[x > 0]) == x.numel())": True,
    "(ids >= 0).all()": True,
    "(ids > 0).all()": False,
    "(ids == 5).sum() == len(ids)": True,
}


def test_a_check_has_the_same_answer_at_every_size(bench):
    torch = pytorch(bench, "--simulate", "12GiB")
    # Below both of the hook's bounds, above the one for results, and above the one for inputs.
    for rows in (2, 33, 525):
        torch.python(f"""
x = torch.randn({rows}, 32000, device="cuda")
ids = torch.arange(32000, dtype=torch.int16).repeat({rows}, 1).cuda()
torch.distributions.Categorical(logits=x).sample()
torch.distributions.Normal(x, x.exp()).rsample()
""")
        assert {it: torch.value(f"({it}).item()") for it in CHECKS} == CHECKS, rows
