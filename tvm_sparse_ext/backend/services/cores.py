"""How many cores the process may use, by its affinity and by the quota of its own cgroup."""

from ctypes import c_uint8, sizeof

from tvm import tirx

from ...ir.scalars import Expr, all_of, equal, maximum, minimum
from ...runtime.native.abi import Word
from ..code import At, Code, Routine
from .libc import formatted, open_file

CpuSet = Word * 64
_ROOT = "/sys/fs/cgroup"


def process_affinity(c: Code) -> tuple[At[Word], Expr]:
    """The affinity of the first thread, since the caller may be pinned, and whether it could be
    read."""
    mask, process = c.new(Word, sizeof(CpuSet) // 8), c.invoke("getpid", result="int32")
    status = c.invoke("sched_getaffinity", process, sizeof(CpuSet), mask, result="int32")
    return mask, equal(status, 0)


@Routine
def _read_numbers(c: Code, folder: Expr, name: Expr, numbers: At[Word]) -> None:
    """Reads the one or two numbers that a file starts with, if it exists."""
    file = open_file(c, folder, name)
    c.invoke("fscanf", file, "%ld %ld", numbers, numbers.pointer + 8, result="int32")
    c.invoke("fclose", file)


@Routine
def _within_quotas(c: Code, cores: Expr, root: Expr, group: Expr) -> None:
    """`cores`, or fewer if the group or one above it has a quota, in either version of cgroups."""
    folder, least = formatted(c, "%s%s", root, group), c.cell(cores)
    c.give_unless(folder, cores)
    with c.repeat():
        quota = c.new(Word, 3)
        _read_numbers(c, folder, "cpu.max", quota)
        _read_numbers(c, folder, "cpu.cfs_quota_us", quota)
        _read_numbers(c, folder, "cpu.cfs_period_us", quota.pointer + 8)
        with c.if_(all_of(quota[0] > 0, quota[1] > 0)):
            least.set(minimum(least.get(), tirx.truncdiv(quota[0] + quota[1] - 1, quota[1])))
        slash = c.invoke("strrchr", folder + c.invoke("strlen", root), ord("/"))
        with c.unless(slash):
            c.leave_loop()
        c.write(slash, 0, "uint8")
    c.invoke("free", folder)
    c.give(least.get())


@Routine
def usable_cores(c: Code) -> None:
    mask, _ = process_affinity(c)
    cores = c.cell(0)
    with c.loop(0, 8 * sizeof(CpuSet)) as cpu:
        cores.add((mask[cpu >> 6] >> (cpu & 63)) & 1)
    cores.set(maximum(cores.get(), 1))
    file = c.invoke("fopen", "/proc/self/cgroup", "re")
    c.give_unless(file, cores.get())
    line, size = c.new(Word), c.new(Word)
    # Lines are like `0::/group` in version 2, and `4:cpu,cpuacct:/group` in version 1.
    with c.repeat(lambda: c.invoke("getline", line, size, file) > 0):
        text = At(c, c_uint8, line[0])
        text[c.invoke("strcspn", text, "\n")] = 0
        for marker, root in (("::/", ""), (":cpu:/", "/cpu"), (":cpu,cpuacct:/", "/cpu")):
            found = c.invoke("strstr", text, marker)
            with c.if_(found):
                cores.set(_within_quotas(c, cores.get(), _ROOT + root, found + len(marker) - 1))
    c.invoke("free", line[0])
    c.invoke("fclose", file)
    c.give(cores.get())
