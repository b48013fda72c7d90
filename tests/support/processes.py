"""What /proc says of a process."""

from pathlib import Path


def children(pid):
    """Those of its main thread, the oldest first."""
    return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


def has_ended(pid):
    """Only by now has a process let go of all its locks. Its memory and namespaces go earlier."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True
