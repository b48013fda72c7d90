"""Stand-ins for the operators that PyTorch gives to cuDNN, cuFFT and cuSOLVER."""

from __future__ import annotations

from vramcap_hook import note
from vramcap_values import is_float

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vramcap_kernels import Wrapper
    from vramcap_values import Arguments, Named, Run, Values

CONVOLUTIONS = (
    "cuDNN cannot run on a simulated card, so its results and an assumed workspace stood in for "
    "each convolution: as much as its input or its output, whichever is larger, up to 1 GiB. "
    "cuDNN may take more or less."
)
TRANSFORMS = (
    "cuFFT cannot run on a simulated card, so each Fourier transform only got a result of the "
    "right shape. cuFFT's workspaces are missing from the figures."
)
SOLVERS = (
    "cuSOLVER cannot run on a simulated card, so the CPU stood in. cuSOLVER's workspaces are "
    "missing from the figures."
)
LARGEST_WORKSPACE = 1 << 30
SOLVER_OPERATORS = """linalg_qr geqrf ormqr linalg_householder_product _linalg_solve_ex linalg_inv_ex
linalg_lu linalg_lu_factor_ex linalg_lu_solve _linalg_det _linalg_slogdet linalg_cholesky_ex cholesky
cholesky_solve cholesky_inverse _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_lstsq"""


class Libraries:
    def __init__(self, torch: Any, values: Values) -> None:
        self.torch, self.values = torch, values

    def wrappers(self) -> dict[Any, Wrapper]:
        aten = self.torch.ops.aten
        transforms = aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default
        # Each version of PyTorch has only some of them.
        names = [name for name in SOLVER_OPERATORS.split() if hasattr(aten, name)]
        solvers = [getattr(aten, name).default for name in names]
        return {
            # Every convolution ends in this one, which is also what `torch.jit.trace` records.
            aten._convolution.default: self.convolve,
            aten.convolution_backward.default: self.convolve_backward,
            **dict.fromkeys(transforms, self.transform),
            **dict.fromkeys(solvers, self.solve),
        }

    def convolve(self, _: Run, operator: Any, args: Arguments, named: Named) -> Any:
        """PyTorch's own convolution would unfold its input into a buffer many times the size."""
        note(CONVOLUTIONS)
        signal, weight = args[:2]
        # The further arguments are cuDNN's settings.
        shape = self.torch.ops.aten.convolution(*map(self.shape_of, args[:9])).shape
        layout = self.layout(signal, weight)
        signal = signal.contiguous(memory_format=layout)
        output = self.empty(shape, signal, layout)
        self.work_on(signal, output)
        return output

    def convolve_backward(self, _: Run, operator: Any, args: Arguments, named: Named) -> Any:
        gradient, signal, weight = args[:3]
        layout = self.layout(signal, weight)
        gradient, signal = (it.contiguous(memory_format=layout) for it in (gradient, signal))
        shapes = signal.shape, weight.shape, gradient.shape[1:2]
        layouts = layout, layout, self.torch.contiguous_format
        results = tuple(
            self.empty(shape, signal, layout) if is_wanted else None
            for shape, layout, is_wanted in zip(shapes, layouts, args[-1])
        )
        self.work_on(signal, gradient)
        return results

    def layout(self, *tensors: Any) -> Any:
        """cuDNN puts the channels last if its input or its weights have them so."""
        torch = self.torch
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].dim())
        is_last = last is not None and any(
            it.is_contiguous(memory_format=last) and not it.is_contiguous() for it in tensors
        )
        return last if is_last else torch.contiguous_format

    def empty(self, shape: Any, like: Any, layout: Any) -> Any:
        return self.torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)

    def work_on(self, signal: Any, output: Any) -> None:
        size = min(max(signal.nbytes, output.nbytes), LARGEST_WORKSPACE)
        # Any kernel will do: a card charges for the first that is launched.
        signal.new_empty(size, dtype=self.torch.uint8).relu_()

    def shape_of(self, it: Any) -> Any:
        is_tensor = isinstance(it, self.torch.Tensor)
        return self.torch.empty_like(it, device="meta") if is_tensor else it

    def transform(self, _: Run, operator: Any, args: Arguments, named: Named) -> Any:
        note(TRANSFORMS)
        result = operator(*map(self.shape_of, args), **named)
        return self.torch.empty_like(result, device=args[0].device)

    def solve(self, _: Run, operator: Any, args: Arguments, named: Named) -> Any:
        """A matrix of guesses may be singular, which would stop the program. The identity is not."""
        note(SOLVERS)
        torch, values = self.torch, self.values
        svd = torch.ops.aten._linalg_svd.default
        is_exact = all(map(values.marks.of, values.tensors(args)))

        def on_cpu(it: Any) -> Any:
            if not isinstance(it, torch.Tensor):
                return it
            if is_exact:
                return values.view(it)
            if it.dim() < 2 or not is_float(it):
                return torch.ones(it.shape, dtype=it.dtype, device="cpu")
            return torch.eye(*it.shape[-2:], dtype=it.dtype, device="cpu").expand(it.shape)

        def on_card(value: Any) -> Any:
            output = torch.empty_like(value, device=args[0].device)
            # PyTorch itself reads the whole numbers, which say that all went well.
            if is_exact or not is_float(value):
                values.store(output, value, True)
            return output

        # It names one of cuSOLVER's methods, and the CPU has its own.
        named = {key: it for key, it in named.items() if (key, operator) != ("driver", svd)}
        result = operator(*map(on_cpu, args), **named)
        return tuple(map(on_card, result)) if isinstance(result, tuple) else on_card(result)
