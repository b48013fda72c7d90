"""Asks PyTorch's own objects what their memory is: weights, an optimiser's state, or a graph's.

`gc.get_referrers` finds a class's objects without letting the program run meanwhile. A list of all
objects would keep the program's tensors alive while it went on, and so raise its peak.
"""

from __future__ import annotations

import gc

from vramcap_sites import OPTIMIZER, WEIGHTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_NODES = 200_000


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
        # PyTorch marks the classes that it has made an optimiser of, and each class costs time.
        used = [it for it in _family(torch.optim.Optimizer) if hasattr(it.step, "hooked")]
        found = _instances([*_family(torch.nn.Parameter), *used])
        weights = {id(it): it for it in found if isinstance(it, torch.Tensor)}
        with torch._C.DisableTorchFunction():
            for fields in [vars(it) for it in found if id(it) not in weights]:
                for group in list(fields.get("param_groups", ())):
                    weights.update({id(it): it for it in list(group["params"])})
                for state in list(fields.get("state", {}).values()):
                    for it in list(state.values()) if isinstance(state, dict) else ():
                        if isinstance(it, torch.Tensor):
                            self.parts[_address(it)] = OPTIMIZER
            for weight in weights.values():
                address = _address(weight)
                self.parts[address] = WEIGHTS
                if address and weight.requires_grad:
                    key = weight.get_device(), weight.nbytes
                    self.trained[key] = self.trained.get(key, 0) + 1


class Graphs:
    """The autograd graphs that are alive. Only the thread that has failed may look at them."""

    def __init__(self, torch: Any) -> None:
        # The blocks of the tensors that are part of a graph, and of those that are not.
        self.attached: set[int] = set()
        self._detached: set[int] = set()
        nodes = []
        with torch._C.DisableTorchFunction():
            for tensor in _instances([torch.Tensor]):
                try:
                    node = tensor.grad_fn
                except RuntimeError:
                    # A view whose base has been changed in place.
                    continue
                (self._detached if node is None else self.attached).add(_address(tensor))
                nodes += [node] * (node is not None)
        uses = dict.fromkeys(nodes, 0)
        nodes = list(uses)
        while nodes and len(uses) < _MOST_NODES:
            for node in {it for it, _ in nodes.pop().next_functions if it is not None}:
                if node not in uses:
                    nodes.append(node)
                uses[node] = uses.get(node, 0) + 1
        # A pass uses each weight once, so this is how many passes the graphs hold. A layer's input
        # may have several users in one pass, and is left out. A cast of a weight is not.
        self.passes = max((count for node, count in uses.items() if _is_weight(node)), default=0)

    def may_keep(self, address: int) -> bool:
        return self.passes > 0 and address not in self._detached


def _is_weight(node: Any) -> bool:
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return type(node).__name__ == "AccumulateGrad"
