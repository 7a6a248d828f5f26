import psutil
import pytest

from jaxkv.runtime.host_memory import get_host_memory


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": 2**20}, 2**20),
        ("0::/job/step", {"job/memory.max": 2**20, "job/step/memory.max": "max"}, 2**20),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2**21}, 2**21),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/job", {"other/memory.max": 2**20}, None),
        (None, {}, None),
    ],
    ids=["v2 container", "v2 ancestor", "v1 container", "v1 unlimited", "other cgroup", "no cgroups"],
)
def test_host_memory_is_smallest_applicable_limit(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_host_memory(tmp_path) == (expected or psutil.virtual_memory().total)
