"""What a case is, and how it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .machine import Machine

Json = dict[str, Any]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


@dataclass
class Case:
    """`body(machine, *arguments)` runs in the parent, and returns its entry in the record."""

    name: str
    body: Callable[..., Json]
    arguments: tuple[Any, ...] = ()

    def run(self, machine: "Machine") -> Json:
        try:
            return {"status": "passed"} | self.body(machine, *self.arguments)
        except Skipped as reason:
            return {"status": "skipped", "note": str(reason)}
        except Failed as reason:
            return {"status": "failed", "note": str(reason)}
        except Exception as error:  # noqa: BLE001 - one broken case must not cost a whole run
            return {"status": "failed", "note": repr(error)}
