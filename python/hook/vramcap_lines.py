"""Which line of the user's own code a stack is put down to."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    # A file, a line number and a function.
    Line = tuple[str, int, str]

UNKNOWN: Line = ("", 0, "")

_INSTALLED = ("/site-packages/", "/dist-packages/", "/torchinductor_")
_OURS = os.path.dirname(__file__) + "/"
_NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", _OURS)
_LONGEST_CODE = 160
# For each file, its text and the first and last line of each loop.
_loops: dict[str, tuple[list[str], list[tuple[int, int]]]] = {}
try:
    _START = os.path.join(os.getcwd(), "")
except OSError:
    _START = "/"


def users_line(stack: Iterable[Line]) -> Line:
    """The innermost line of the user's own files, in a stack that starts with the innermost.

    Where there is none, it is a line given with `-c` or on stdin, or else the innermost of all.
    """
    innermost = typed = None
    for line in stack:
        file = line[0]
        innermost = innermost or line
        if file in ("<string>", "<stdin>"):
            typed = typed or line
        elif is_users(file):
            return line
    return typed or innermost or UNKNOWN


def is_users(file: str) -> bool:
    return file.startswith("<ipython") or not (file.startswith("<") or is_installed(file))


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_installed(file: str) -> bool:
    first, second, third = _INSTALLED
    return first in file or second in file or third in file or file.startswith(_NOT_THE_USERS)


def code_of(line: Line) -> str:
    import linecache

    return linecache.getline(line[0], line[1]).strip()


def joins_on(line: Line) -> bool:
    """As `rows = torch.cat([rows, more])` does."""
    import re

    return bool(re.match(r"(\S+) ?=.*(cat|concatenate|stack)\(.*(?<!\w)\1(?!\w)", code_of(line)))


def only_converts(line: Line) -> bool:
    """As `weights[name] = weight.half()` does."""
    import re

    casts = "cuda|to|type|half|float|bfloat16|contiguous"
    return bool(re.search(rf"\.({casts})\([^()]*\)[)\s]*(#.*)?$", code_of(line)))


def is_in_a_loop(line: Line) -> bool:
    import linecache

    file, number, _ = line
    source = linecache.getlines(file)
    # linecache makes a new list when a file has changed.
    if file not in _loops or _loops[file][0] is not source:
        _loops[file] = source, _find_loops("".join(source))
    return any(first <= number <= last for first, last in _loops[file][1])


def _find_loops(source: str) -> list[tuple[int, int]]:
    import ast
    import warnings

    try:
        with warnings.catch_warnings():
            # Python has given the file's warnings once already.
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    loops = ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp
    return [(it.lineno, it.end_lineno or 0) for it in ast.walk(tree) if isinstance(it, loops)]


def may_repeat(stack: tuple[Line, ...]) -> list[Line]:
    """The frames of a model that can bring one call of it back to the same place."""
    found = [it for it in stack if not code_of(it) or is_in_a_loop(it)]
    file, _, function = stack[0]
    # Recurrent layers and TorchScript have their loops in C++.
    if file.endswith("/torch/nn/modules/rnn.py") or function == "_call_impl":
        found.append(stack[0])
    return found


def describe(line: Line) -> dict[str, object]:
    """A file under the starting folder gets a relative name, which is the same in any checkout."""
    file, number, function = line
    code = code_of(line)[:_LONGEST_CODE]
    name = file.removeprefix(_START) if _START != "/" else file
    texts = {"file": name, "function": function, "code": code}
    # JSON cannot carry the surrogates that stand for a name's undecodable bytes.
    texts = {key: it.encode(errors="backslashreplace").decode() for key, it in texts.items()}
    return {**texts, "line": max(number or 0, 0)}
