"""Puts a Python function around one of PyTorch's CUDA kernels."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Wrapper = Callable[[Callable[[], Any], Any, tuple[Any, ...], dict[str, Any]], Any]
    """Gets a call that runs the kernel, the operator, and its arguments by place and by name."""

# A library takes its kernels back when it is collected.
_libraries: list[Any] = []


def wrap(torch: Any, wrappers: dict[Any, Wrapper]) -> None:
    """At this level the wrapper also sees the calls that PyTorch's own C++ makes. A dispatch mode
    would see them too, but PyTorch takes other paths under one, which need other amounts of memory.
    """
    import warnings

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        # PyTorch warns that a kernel was overridden.
        warnings.simplefilter("ignore")
        for operator, wrapper in wrappers.items():
            library.impl(operator, _kernel(torch, operator, wrapper), "CUDA", with_keyset=True)


def _kernel(torch: Any, operator: Any, wrapper: Wrapper) -> Callable[..., Any]:
    original = torch.library.get_kernel(operator, "CUDA")
    is_tensor = [str(it.type) == "Tensor" for it in operator._schema.arguments]

    # Arithmetic takes a number as it is, and works with more precision than its tensor's type has.
    name = operator.overloadpacket.__name__
    takes_numbers = name != "copy_" and torch._C._should_allow_numbers_as_tensors(name)

    def as_tensor(number: Any, args: tuple[Any, ...]) -> Any:
        """The 1 of `x + 1` arrives as a number, which the original kernel does not take."""
        partner = [it for it in args if isinstance(it, torch.Tensor)][-1]
        widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
        return torch.tensor(number, dtype=widest, device="cpu").to(
            torch.result_type(partner, number)
        )

    def kernel(keys: Any, *given: Any, **kwargs: Any) -> Any:
        args = tuple(
            as_tensor(it, given) if wanted and isinstance(it, (int, float, complex)) else it
            for it, wanted in zip(given, is_tensor)
        )
        shown = given if takes_numbers else args
        return wrapper(lambda: original.call_boxed(keys, *args, **kwargs), operator, shown, kwargs)

    # Otherwise torch.compile would take this function, and what it calls, for the program's.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel
