"""Remembers which of PyTorch's storages hold true values on the simulated card."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Marks:
    """A mark is True for exact values, False for guesses, and None where there is no value.

    They are kept by address. Once Python has an object for a storage, autograd no longer adds into
    it in place, and needs more memory. So only a storage that has a value gets one.
    """

    def __init__(self, torch: Any) -> None:
        self._address = torch._C._storage_address
        self._marks: dict[int, bool | None] = {}
        # The type and the number of each storage that has no value but is known to be all alike.
        self._fills: dict[int, tuple[Any, int]] = {}

    def of(self, tensor: Any) -> bool | None:
        if not tensor.numel():
            return True
        return self._marks.get(self._address(tensor), tensor.is_cpu or None)

    def set(self, tensor: Any, mark: bool | None) -> None:
        """For a tensor that has just been written, and may be only a part of its storage."""
        address = self._address(tensor)
        self._fills.pop(address, None)
        if mark is None and (tensor.is_cpu or address not in self._marks):
            return
        storage = tensor.untyped_storage()
        if mark and tensor.nbytes < storage.nbytes():
            mark = bool(self.of(tensor))
        self._keep(storage, address, mark)

    def fill_of(self, tensor: Any) -> int:
        """What each element of a tensor of whole numbers or flags stands for, if it has no value."""
        dtype, number = self._fills.get(self._address(tensor), (None, 0))
        return number if dtype == tensor.dtype else 0

    def set_fill(self, tensor: Any, number: int) -> None:
        """For a tensor on the card that is too large to write, and is `number` throughout."""
        self.set(tensor, None)
        if number and tensor.nbytes == (storage := tensor.untyped_storage()).nbytes():
            address = self._address(tensor)
            self._keep(storage, address, None)
            self._fills[address] = tensor.dtype, number

    def _keep(self, storage: Any, address: int, mark: bool | None) -> None:
        import weakref

        if address not in self._marks:
            weakref.finalize(storage, self._forget, address).atexit = False
        self._marks[address] = mark

    def _forget(self, address: int) -> None:
        del self._marks[address]
        self._fills.pop(address, None)
