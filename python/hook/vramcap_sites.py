"""A site is a whole stack from which memory is asked for, and what that says of the memory."""

from __future__ import annotations

from vramcap_lines import is_ours, is_users, users_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from vramcap_lines import Line

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"
ACTIVATIONS, OTHER = "activations", "other"
PARTS = WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER

_RUNS_A_MODEL = "_wrapped_call_impl", "_call_impl", "forward", "generate"
# Outside a model's call, these only make, move or load its weights.
_LOADERS = "/torch/nn/modules/", "/torch/serialization.py", "/safetensors/"
_MOST_SITES = 8192


class Site:
    def __init__(self, stack: tuple[Line, ...]) -> None:
        """`stack` starts with the innermost frame."""
        self.stack = stack
        self.line = users_line(stack)
        self.users_lines = [it for it in stack if is_users(it[0])] or [self.line]
        depth = max((at + 1 for at, it in enumerate(stack) if it[2] in _RUNS_A_MODEL), default=0)
        self.is_in_model = depth > 0
        # The frames outside the model, which all that one call of it takes has in common.
        self.call = stack[depth:]
        self.in_model = stack[:depth]
        # One call may reach a line by several ways, as `generate` does for a prompt and for a token.
        self.place: object = (self.call, self.line, stack[:1]) if depth else self
        # Whoever finds a weight or an optimiser's state among this site's blocks corrects this.
        self.part = self._likely_part()
        # For the backward pass, the size of the weights that these may be the gradients of.
        self.gradient_size = 0
        self.is_backward = False
        self.blocks = 0

    def _likely_part(self) -> str:
        if self.is_in_model:
            return ACTIVATIONS
        for file, _, function in self.stack:
            if function == "from_pretrained" or any(it in file for it in _LOADERS):
                return WEIGHTS
            if function == "_init_group":
                return OPTIMIZER
        is_loss = any(it[0].endswith("/torch/nn/functional.py") for it in self.stack)
        return ACTIVATIONS if is_loss else OTHER


class Sites:
    """One object for each site. It forgets those that hold nothing once there are too many."""

    def __init__(self) -> None:
        self._known: dict[object, Site] = {}
        self._most = _MOST_SITES

    def of(self, stack: Iterable[Line]) -> Site:
        frames = tuple(it for it in stack if not is_ours(it[0]))
        return self._known.get(frames) or self._add(frames, Site(frames))

    def of_backward(self, caller: Site, gradient_size: int) -> Site:
        """The backward pass has no stack of its own. `caller` is where it was last started."""
        key = caller, gradient_size
        if key not in self._known:
            site = self._add(key, Site(caller.stack))
            site.is_backward, site.gradient_size, site.part = True, gradient_size, ACTIVATIONS
            site.place = site
        return self._known[key]

    def _add(self, key: object, site: Site) -> Site:
        if len(self._known) >= self._most:
            self._known = {key: it for key, it in self._known.items() if it.blocks}
            self._most = len(self._known) + _MOST_SITES
        self._known[key] = site
        return site
