import pytest

from kvcached.memory import host
from kvcached.sizes import GiB

V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{4 * GiB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{3 * GiB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GiB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu:/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GiB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GiB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GiB}\n",
}
UNLIMITED = {"proc/self/cgroup": "0::/\n"}


@pytest.mark.parametrize(
    ("files", "total", "free"), [(V2, 4, 2), (V1_IN_A_CONTAINER, 4, 2), (UNLIMITED, 64, 40)]
)
def test_the_containers_limit_is_the_hosts_size(tmp_path, files, total, free):
    meminfo = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.total_bytes(tmp_path), host.free_bytes(tmp_path)) == (total * GiB, free * GiB)
