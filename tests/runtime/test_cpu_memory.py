"""CPU memory under a container's limit, on made-up cgroup files."""

from types import SimpleNamespace

import pytest

from vlkernels.memory import cpu as cpu_memory

V2 = {"memory.max": 400, "memory.current": 350, "memory.stat": "anon 9\nactive_file 20\ninactive_file 30\nshmem 7"}
V1 = {
    "memory.limit_in_bytes": 400,
    "memory.usage_in_bytes": 350,
    "memory.stat": "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 30",
}
CASES = {
    "docker": ("0::/", {"": V2}, 100),
    "slurm": ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}, 100),
    "docker on v1": ("5:cpu,cpuacct:/other\n4:memory:/docker/id\n0::/", {"memory": V1}, 100),
    "v1 without a limit": ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, 1000),
    "over its limit": ("0::/", {"": V2 | {"memory.current": 460}}, 0),
    "no cgroups": (None, {}, 1000),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(case, tmp_path, monkeypatch):
    memberships, groups, expected = CASES[case]
    if memberships:
        (tmp_path / "cgroup").write_text(memberships + "\n")
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    monkeypatch.setattr(cpu_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cpu_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert cpu_memory.available_cpu_bytes() == expected
