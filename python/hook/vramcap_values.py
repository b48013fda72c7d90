"""Works out on the CPU the values that steer a PyTorch program, as the simulated card computes none.

Whole numbers and flags decide when `generate` ends, which attention kernel a mask gets, and how
many elements a mask selects. So after its kernel has "run", and taken the memory that it takes on a
GPU, each of the operators below runs again on the CPU. The simulated card's memory is ordinary
memory, so that reads and writes the tensors in place, and takes nothing of the card.

A storage is exact, guessed, or has no value. What has none is read as a stand-in, and what is worked
out from a stand-in or from a guess is a guess. A mask that is too large to write, and alike throughout,
becomes its own stand-in, so a check such as `isfinite(x).all()` has one answer at every size.
"""

from __future__ import annotations

import os

from vramcap_hook import note
from vramcap_lines import users_line
from vramcap_marks import Marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from vramcap_kernels import Wrapper
    from vramcap_lines import Line

    Run = Callable[[], Any]
    Arguments = tuple[Any, ...]
    Named = dict[str, Any]

PICKS = "argmax argmin max min sort topk"
OVERWRITES = "copy_ fill_ zero_"
OPERATORS = f"""{PICKS} {OVERWRITES} eq ne lt le gt ge isin isnan logical_and logical_or logical_not
logical_xor bitwise_and bitwise_or bitwise_xor bitwise_not add sub mul div floor_divide remainder neg
abs reciprocal clamp clamp_min clamp_max maximum minimum where masked_fill all any sum prod cumsum amax
amin arange cat tril triu flip roll gather scatter scatter_add index index_select index_copy
_index_put_impl searchsorted bucketize masked_select masked_scatter take index_fill index_add
count_nonzero"""
# These and the pointwise operators can be run on one element in place of many that are alike.
REDUCTIONS = "all any amax amin max min sum count_nonzero"
# These only move the elements of their first argument.
MOVES = "cat flip roll gather index index_select take masked_select"
SIZED_BY_VALUES = "nonzero _unique2 unique_consecutive unique_dim bincount repeat_interleave"

# Elements of an input, and of a result that is whole numbers or flags. More would slow a job down.
MOST_READ, MOST_WHOLE = 1 << 24, 1 << 20
# Enough for a loss scale or the scores of a beam search, and too few for a layer's work.
MOST_FLOATS = 1024
# These take tensors to the host and back without looking at them, as do PyTorch's own threads.
CARRIERS = "/torch/distributed/", "/torch/_inductor/"

READ = (
    "The program read a value that no kernel computed, first at {}. On a simulated card such a number is "
    "made up, so whatever it steers may need other sizes on a GPU."
)
SIZED = (
    "A tensor's size came from values that no kernel computed, first at {}. On a GPU it will have another "
    "size, so the figures may be far off."
)


class Values:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.marks = Marks(torch)
        self.said: set[str] = set()

    def wrappers(self) -> dict[Any, Wrapper]:
        aten = self.torch.ops.aten
        found: dict[Any, Wrapper] = dict.fromkeys(self.overloads(OPERATORS), self.compute)
        found |= dict.fromkeys(self.overloads(SIZED_BY_VALUES), self.size_by_values)
        found[aten.copy_.default] = self.copy
        found[aten._local_scalar_dense.default] = self.item
        found[aten.equal.default] = self.equal
        return found

    def overloads(self, names: str) -> list[Any]:
        """Those with a CUDA kernel of their own, in place or not. The others end in one of these."""
        aten, has_kernel = self.torch.ops.aten, self.torch._C._dispatch_has_kernel_for_dispatch_key
        registered = set(self.torch._C._dispatch_get_all_op_names())
        packets = [getattr(aten, name + end, None) for name in names.split() for end in ("", "_")]
        every = [getattr(it, name) for it in packets if it for name in it.overloads()]
        return [it for it in every if it.name() in registered and has_kernel(it.name(), "CUDA")]

    def compute(self, run: Run, operator: Any, args: Arguments, kwargs: Named) -> Any:
        result = run()
        outputs = self.tensors(result)
        is_wanted = any(
            it.numel() <= (MOST_FLOATS if is_float(it) else MOST_WHOLE) for it in outputs
        )
        is_done = is_wanted and self.repeat_on_cpu(operator, args, kwargs, outputs)
        if not (is_done or self.repeat_in_small(operator, args, kwargs, outputs)):
            for output in outputs if operator._schema.is_mutable else ():
                self.marks.set(output, None)
        return result

    def repeat_on_cpu(self, operator: Any, args: Arguments, kwargs: Named, outputs: Any) -> bool:
        name = operator.overloadpacket.__name__
        # Outputs that are passed in come by name, and none of these operators has an input so.
        inputs = self.tensors(args[1:] if name in OVERWRITES.split() else args)
        if any(it.numel() > MOST_READ for it in inputs):
            return False
        if self.torch.cuda.is_current_stream_capturing():
            return False
        marks = {self.marks.of(it) for it in inputs}
        # A sum of many stand-ins could overflow.
        most_floats = MOST_FLOATS * all(
            self.marks.of(it) is not None or it.numel() <= MOST_FLOATS for it in inputs
        )
        if all(is_float(it) and it.numel() > most_floats for it in outputs):
            return False
        try:
            results = self.tensors(self.on_cpu(operator, args, kwargs))
            for output, value in zip(outputs, results):
                if is_float(output) and output.numel() > most_floats:
                    self.marks.set(output, None)
                else:
                    self.store(output, value, marks <= {True})
        except (RuntimeError, IndexError):
            # The CPU lacks the type, or a guess is no valid index. A GPU would have gone on.
            return False
        return True

    def repeat_in_small(self, operator: Any, args: Arguments, kwargs: Named, outputs: Any) -> bool:
        """For whole numbers and flags that are too many to repeat, or come from too many."""
        torch, marks, name = self.torch, self.marks, operator.overloadpacket.__name__
        if len(outputs) != 1 or is_float(output := outputs[0]) or not output.is_cuda:
            return False
        if torch.cuda.is_current_stream_capturing():
            return False
        if name in MOVES.split():
            return self.move_fill(self.tensors(args[0]), output)
        is_overwrite = name in OVERWRITES.split()
        if not (is_overwrite or name in REDUCTIONS.split() or torch.Tag.pointwise in operator.tags):
            return False
        inputs = self.tensors(args[1:] if is_overwrite else args)
        known = [it for it in inputs if marks.of(it) is not None]
        # Counted from the last, as broadcasting does. Along the others, one element stands for all.
        varying = {at: n for it in known for at, n in enumerate(it.shape, -it.dim()) if n != 1}
        # A mask costs little beside values that are in memory already, however many those are.
        most = max(
            [MOST_WHOLE, *(it.numel() for it in known if torch.bool in (it.dtype, output.dtype))]
        )
        if torch.Size(varying.values()).numel() > most:
            return False
        try:
            value = self.on_cpu(operator, args, kwargs, varying)
            if name in ("sum", "count_nonzero") and not known:
                value = value * (args[0].numel() // max(output.numel(), 1))
            if output.numel() <= most:
                self.store(output, value, all(map(marks.of, inputs)))
            elif (number := value.flatten()[0]).eq(value).all():
                marks.set_fill(output, number.item())
            else:
                return False
        except (RuntimeError, IndexError):
            return False
        return True

    def move_fill(self, sources: list[Any], output: Any) -> bool:
        fills = {self.marks.fill_of(it) for it in sources if it.numel()}
        if len(fills) != 1 or not all(fills):
            return False
        self.marks.set_fill(output, *fills)
        return True

    def copy(self, run: Run, operator: Any, args: Arguments, kwargs: Named) -> Any:
        target, source = args[:2]
        if target.is_cpu and source.numel() and not self.marks.of(source):
            self.say(READ)
            # It may come back, as it does from a collective.
            self.marks.set(target, False)
            if self.is_stale(source) and (target.numel() <= MOST_WHOLE or not is_float(source)):
                result = run()
                try:
                    self.view(target).fill_(self.stand_in_number(source))
                except RuntimeError:
                    # The CPU cannot fill the narrowest types of float.
                    pass
                return result
        is_plain = (target.dtype, target.shape) == (source.dtype, source.shape)
        if is_plain and target.is_contiguous() and source.is_contiguous():
            if (
                target.is_cuda
                and source.is_cpu
                and is_float(source)
                and source.numel() > MOST_WHOLE
            ):
                # Weights steer nothing, and keeping them would take as much of the host's memory.
                self.marks.set(target, None)
                return target
            # The card's copy engine has done it, whatever the size.
            result = run()
            if target.is_cuda and not self.move_fill([source], target):
                self.marks.set(target, self.marks.of(source))
            return result
        return self.compute(run, operator, args, kwargs)

    def is_stale(self, tensor: Any) -> bool:
        """Whether it holds what an earlier tensor left in the allocator's block. Memory that PyTorch
        only borrows, as from another process, may have been filled by its owner."""
        return self.marks.of(tensor) is None and bool(tensor.untyped_storage().resizable())

    def item(self, run: Run, operator: Any, args: Arguments, kwargs: Named) -> Any:
        result = run()
        if not self.marks.of(args[0]):
            self.say(READ)
        return self.stand_in(args[0]).item() if self.marks.of(args[0]) is None else result

    def equal(self, run: Run, operator: Any, args: Arguments, kwargs: Named) -> Any:
        if not all(map(self.marks.of, args)):
            self.say(READ)
        return self.on_cpu(operator, args, kwargs)

    def size_by_values(self, run: Run, operator: Any, args: Arguments, kwargs: Named) -> Any:
        """The kernel is left out, with its scratch memory: it would take its size from stale bytes."""
        if kwargs.get("output_size") is not None:
            return self.compute(run, operator, args, kwargs)
        is_exact = all(map(self.marks.of, self.tensors(args)))
        if not is_exact:
            self.say(SIZED)
        if operator.overloadpacket.__name__ == "nonzero" and self.is_large_fill(args[0]):
            # Its indices would take many times the mask's size in the host's memory.
            output = kwargs.get("out", args[0].new_empty(0, dtype=self.torch.int64))
            self.marks.set(output.resize_(args[0].numel(), args[0].dim()), None)
            return output
        values = self.tensors(self.on_cpu(operator, args, kwargs))
        outputs = self.tensors(list(kwargs.values())) or [
            args[0].new_empty(0, dtype=it.dtype) for it in values
        ]
        for output, value in zip(outputs, values):
            self.store(output.resize_(value.shape), value, is_exact)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def is_large_fill(self, tensor: Any) -> bool:
        return bool(self.marks.fill_of(tensor)) and tensor.numel() > MOST_WHOLE

    def on_cpu(
        self, operator: Any, args: Arguments, kwargs: Named, whole: Container[int] | None = None
    ) -> Any:
        """Changes none of the arguments. Given `whole`, it cuts every other dimension down to 1."""
        is_pick = operator.overloadpacket.__name__ in PICKS.split()

        def value(it: Any) -> Any:
            if isinstance(it, list):
                return [value(item) for item in it]
            if not isinstance(it, self.torch.Tensor):
                return it
            seen = self.stand_in(it, is_pick) if self.marks.of(it) is None else self.view(it)
            if whole is None:
                return seen
            return seen[tuple(slice(None if at in whole else 1) for at in range(-it.dim(), 0))]

        def output(it: Any) -> Any:
            is_tensor = isinstance(it, self.torch.Tensor)
            return self.torch.empty(0, dtype=it.dtype, device="cpu") if is_tensor else it

        first, *rest = map(value, args)
        if operator.overloadpacket.__name__.endswith("_"):
            first = first.clone()
        return operator(first, *rest, **{name: output(it) for name, it in kwargs.items()})

    def stand_in(self, tensor: Any, is_pick: bool = False) -> Any:
        torch, shape = self.torch, tensor.shape
        if is_pick and is_float(tensor) and shape:
            # The token that ends a text lies at one end of a vocabulary. A pick from well inside
            # lets `generate` run to its longest, and one off the middle does so with beams too.
            place = torch.arange(shape[-1], device="cpu")
            return (place - 0.41 * shape[-1]).abs().neg().to(tensor.dtype).expand(shape)
        number = self.stand_in_number(tensor)
        return torch.full((), number, dtype=tensor.dtype, device="cpu").expand(shape)

    def stand_in_number(self, tensor: Any) -> int:
        """A number is 1, which is finite and safe to divide by. A whole number is 0, a valid index,
        unless it is known to be another."""
        return 1 if is_float(tensor) else self.marks.fill_of(tensor)

    def view(self, tensor: Any) -> Any:
        """The same memory, as a tensor on the CPU."""
        import ctypes

        if tensor.is_cpu:
            return tensor.detach()
        if not tensor.numel():
            return self.torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        memory = (ctypes.c_char * (span * tensor.element_size())).from_address(tensor.data_ptr())
        flat = self.torch.frombuffer(memory, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride())

    def store(self, output: Any, value: Any, is_exact: bool) -> None:
        self.view(output).copy_(value)
        self.marks.set(output, is_exact)

    def tensors(self, things: Any) -> list[Any]:
        if isinstance(things, (list, tuple)):
            return [tensor for it in things for tensor in self.tensors(it)]
        return [things] if isinstance(things, self.torch.Tensor) else []

    def say(self, text: str) -> None:
        if text in self.said:
            return
        callers = _callers()
        if not callers or any(it in callers[0][0] for it in CARRIERS):
            return
        self.said.add(text)
        path, line, _ = users_line(callers)
        note(text.format(f"{os.path.basename(path)}:{line}"))


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _callers() -> list[Line]:
    """The frames outside this hook, innermost first."""
    import traceback

    lines = [(it.f_code.co_filename, number, "") for it, number in traceback.walk_stack(None)]
    return [it for it in lines if os.path.dirname(it[0]) != os.path.dirname(__file__)]
