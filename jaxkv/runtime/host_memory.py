"""The host memory that this process may use."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

# By the controller's name in /proc/self/cgroup, which is empty in cgroup v2: its mount point and limit file.
_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


@functools.cache
def get_host_memory(root: Path = Path("/")) -> int:
    """The physical memory in bytes, or a container's or batch job's smaller limit, which psutil omits."""
    limits = [psutil.virtual_memory().total]
    for path in _list_limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # without a limit, the file is absent or holds "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _list_limit_files(root: Path) -> Iterator[Path]:
    """The limit file of this process's cgroup and of each ancestor, whose limits also apply."""
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.is_file() else ():
        _, controllers, cgroup_name = line.split(":", 2)
        cgroup = Path(cgroup_name.lstrip("/"))
        for controller in _LIMIT_FILES.keys() & controllers.split(","):
            mount_point, file_name = _LIMIT_FILES[controller]
            yield from (root / mount_point / ancestor / file_name for ancestor in (cgroup, *cgroup.parents))
