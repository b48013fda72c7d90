"""Asks PyTorch's own objects what their memory is: weights, an optimiser's state, or a graph's.

`gc.get_referrers` finds a class's objects without letting the program run meanwhile. A list of all
objects would keep the program's tensors alive while it went on, and so raise its peak.
"""

from __future__ import annotations

import gc

from vramcap_sites import OPTIMIZER, WEIGHTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    # A tensor's id, address, offset in its block, element size, card, bytes, and if it is trained.
    Facts = tuple[Any, ...]

_MOST_NODES = 200_000
_saving_fields: dict[type, list[str]] = {}


def _family(kind: Any) -> list[Any]:
    return [kind, *(it for child in kind.__subclasses__() for it in _family(child))]


def _instances(kinds: list[Any]) -> list[Any]:
    wanted = set(kinds)
    return [it for it in gc.get_referrers(*kinds) if type(it) in wanted]


def _address(tensor: Any) -> int:
    """Where its block starts; 0 if it has none on a card."""
    try:
        offset = tensor.storage_offset() * tensor.element_size()
        return int(tensor.data_ptr() - offset) if tensor.is_cuda else 0
    except RuntimeError:
        # A sparse tensor, or a wrapper of others.
        return 0


class Model:
    """The part that each block of weights or state is, and how many trained weights have each size."""

    def __init__(self, torch: Any) -> None:
        self.parts: dict[int, str] = {}
        self.trained: dict[tuple[int, int], int] = {}
        try:
            with torch._C.DisableTorchFunction():
                weights, state = _weights_and_state(torch)
        except RuntimeError:
            # A tensor that will not say where it is. The stacks still tell most of the parts.
            return
        for _, start, offset, width, *_ in state:
            self.parts[start - offset * width] = OPTIMIZER
        # An optimiser's weights are mostly parameters too, and count once.
        for _, start, offset, width, device, size, is_trained in set(weights):
            self.parts[start - offset * width] = WEIGHTS
            if start and is_trained:
                self.trained[device, size] = self.trained.get((device, size), 0) + 1


def _weights_and_state(torch: Any) -> tuple[list[Facts], list[Facts]]:
    """The program can run between any two instructions of Python's. If this thread held a tensor
    then, the program's `del` would not free it, and its next request could fail.

    So the search is laid out as lazy iterators over functions written in C, and one call runs it
    all, from finding the objects to letting go of them. No Python function may be among them.
    """
    from functools import partial
    from itertools import chain, starmap
    from operator import attrgetter, methodcaller

    flat = chain.from_iterable

    def only(kind: Any, things: Iterable[Any]) -> Iterable[Any]:
        # Unlike `isinstance`, this does not ask a metaclass.
        return filter(partial(type.__instancecheck__, kind), things)

    def field(name: str, dicts: Iterable[Any]) -> Iterable[Any]:
        return map(methodcaller("get", name, ()), only(dict, dicts))

    def values(dicts: Iterable[Any]) -> Iterable[Any]:
        return flat(map(dict.values, only(dict, dicts)))

    def on_cards(things: Iterable[Any]) -> Iterable[Any]:
        on_a_card = filter(attrgetter("is_cuda"), only(torch.Tensor, things))
        return filter(torch._C._has_storage, on_a_card)

    def optimizers(name: str) -> Iterable[Any]:
        return field(name, map(vars, only(torch.optim.Optimizer, found)))

    # PyTorch marks the classes that it has made an optimiser of, and each class costs time.
    used = [it for it in _family(torch.optim.Optimizer) if hasattr(it.step, "hooked")]
    kinds = [*_family(torch.nn.Parameter), *used]
    found: list[Any] = []
    weights: list[Any] = []
    state: list[Any] = []
    trained = flat(field("params", flat(only(list, optimizers("param_groups")))))
    base = torch.Tensor
    getters = [id, base.data_ptr, base.storage_offset, base.element_size]
    getters += map(attrgetter, ("device.index", "nbytes", "requires_grad"))
    # Columns of numbers, since making a tuple for each tensor could start a collection.
    steps: list[Callable[[], Any]] = [
        partial(found.extend, flat(starmap(gc.get_referrers, [kinds]))),
        partial(weights.extend, on_cards(chain(only(torch.nn.Parameter, found), trained))),
        partial(state.extend, on_cards(values(values(optimizers("state"))))),
        *(partial(list, map(getter, it)) for it in (weights, state) for getter in getters),
        *(it.clear for it in (found, weights, state)),
    ]
    columns = list(map(methodcaller("__call__"), steps))[3:-3]
    return list(zip(*columns[: len(getters)])), list(zip(*columns[len(getters) :]))


class Graphs:
    """The autograd graphs that are alive. Only the thread that has failed may look at them."""

    def __init__(self, torch: Any) -> None:
        # The blocks of Python's tensors, of those that are part of a graph, and those that graphs save.
        self._named: set[int] = set()
        self.attached: set[int] = set()
        self._saved: set[int] = set()
        nodes = []
        with torch._C.DisableTorchFunction():
            for tensor in _instances([torch.Tensor]):
                try:
                    node = tensor.grad_fn
                except RuntimeError:
                    # A view whose base has been changed in place.
                    continue
                self._named.add(_address(tensor))
                if node is not None:
                    self.attached.add(_address(tensor))
                    nodes.append(node)
            uses = dict.fromkeys(nodes, 0)
            nodes = list(uses)
            while nodes and len(uses) < _MOST_NODES:
                saved = _saved_by(node := nodes.pop())
                # The backward pass has been here, and has freed all that lies behind.
                if saved and all(it is None for it in saved):
                    continue
                self._saved.update(_address(it) for it in saved if isinstance(it, torch.Tensor))
                for earlier in {it for it, _ in node.next_functions if it is not None}:
                    if earlier not in uses:
                        nodes.append(earlier)
                    uses[earlier] = uses.get(earlier, 0) + 1
        if not hasattr(torch._C._autograd.SavedTensor, "data"):
            self._saved = self.attached
        # A pass uses each weight once, so this is how many passes the graphs hold. A layer's input
        # may have several users in one pass, and is left out. A cast of a weight is not.
        self.passes = max((count for node, count in uses.items() if _is_weight(node)), default=0)
        # No one pass has more turns of `nn.Sequential`'s loop than this.
        sequences = _instances(_family(torch.nn.Sequential))
        self.layers = sum(len(vars(it).get("_modules", ())) for it in sequences)

    def may_keep(self, address: int) -> bool:
        return self.passes > 0 and (address in self._saved or address not in self._named)


def _saved_by(node: Any) -> list[Any]:
    """None stands for what is freed. Unlike `_saved_`, these fields run no hook of the program's."""
    kind = type(node)
    if kind not in _saving_fields:
        _saving_fields[kind] = [it for it in dir(kind) if it.startswith("_raw_saved_")]
    try:
        fields = [getattr(node, it) for it in _saving_fields[kind]]
    except RuntimeError:
        return [None]
    each = (it for field in fields for it in (field if isinstance(field, tuple) else [field]))
    return [getattr(it, "data", it) for it in each]


def _is_weight(node: Any) -> bool:
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return type(node).__name__ == "AccumulateGrad"
