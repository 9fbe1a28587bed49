"""How many cores a process on Linux may use: the physical ones of its affinity mask, or fewer under
a cgroup's quota."""

from ircomp.backend.runtime.language import (
    I32,
    I64,
    U64,
    Bool,
    Byte,
    Pointer,
    break_if,
    call,
    counting,
    fill,
    loop,
    return_if,
    seldom_run,
    stack,
    string,
    variable,
    when,
)

MASK_BYTES = 1024
_MOST_CPUS = 8 * MASK_BYTES
_LONGEST_PATH = 4096
_SIBLINGS = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"


def _format(text: Pointer, form: Pointer, field: Pointer | I64) -> None:
    call(I32, "snprintf", text, U64(_LONGEST_PATH), form, field, fixed=3)


@seldom_run
def read_numbers(form_of_path: Pointer, field: I64, first: Pointer, second: Pointer) -> None:
    """Read up to two from a file. What is not there leaves its place as it is."""
    path = stack(_LONGEST_PATH)
    _format(path, form_of_path, field)
    file = call(Pointer, "fopen", path, string("re"))
    return_if(file.is_null)
    call(I32, "fscanf", file, string("%ld %ld"), first, second, fixed=2)
    call(I32, "fclose", file)


def _own_group() -> Pointer:
    """That of version 1 with the controller ``cpu`` comes before the one group of version 2."""
    line, controllers, path, unified = (stack(_LONGEST_PATH) for _ in range(4))
    unified.place(Byte).value = 0
    group = variable(unified)
    file = call(Pointer, "fopen", string("/proc/self/cgroup"), string("re"))
    with when(~file.is_null):
        with loop():
            break_if(group.value == path)
            break_if(call(Pointer, "fgets", line, _LONGEST_PATH, file).is_null)
            call(I32, "sscanf", line, string("0::%[^\n]"), unified, fixed=2)
            version_1 = string("%*d:%[^:]:%[^\n]")
            with when(call(I32, "sscanf", line, version_1, controllers, path, fixed=2) == 2):
                _format(line, string(",%s,"), controllers)
                with when(~call(Pointer, "strstr", line, string(",cpu,")).is_null):
                    group.value = path
        call(I32, "fclose", file)
    return group.value


def _quota(group: Pointer) -> I64:
    """How many cores' worth of time a group and those above it allow, rounded up. A container may
    see its own group as the root, and none of the names on the way there."""
    least = variable(I64(_MOST_CPUS))
    with loop():
        time, period = variable(I64(0)), variable(I64(0))
        for path, first, second in [
            ("/sys/fs/cgroup%s/cpu.max", time, period),
            ("/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", time, time),
            ("/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", period, period),
        ]:
            read_numbers(string(path), I64.of(group), first.address, second.address)
        with when(time.value > 0):
            least.value = least.value.at_most((time.value - 1) // period.value.at_least(1) + 1)
        slash = call(Pointer, "strrchr", group, ord("/"))
        break_if(slash.is_null)
        slash.place(Byte).value = 0
    return least.value


@seldom_run
def usable_cores(mask: Pointer, mask_bytes: I64) -> I64:
    """CPUs are of one core if their lists of siblings start alike. One without a list is a core."""
    cores = variable(I64(0))
    counted = stack(_MOST_CPUS)
    fill(counted, 0, _MOST_CPUS)
    for cpu in counting(0, mask_bytes * 8):
        with when(Bool.of(mask.place(Byte, cpu >> 3).value >> Byte.of(cpu & 7))):
            first, second = variable(cpu), variable(cpu)
            read_numbers(string(_SIBLINGS), cpu, first.address, second.address)
            is_counted = counted.place(Byte, first.value & (_MOST_CPUS - 1))
            cores.value += I64.of(is_counted.value == 0)
            is_counted.value = 1
    return cores.value.at_most(_quota(_own_group()))
