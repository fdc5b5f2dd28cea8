"""The one thread pool that all models in a process share.

A parallel loop is cut into tasks. The caller opens it as the pool's job and starts on the tasks
itself; workers that arrive in time take a seat and help. The caller closes the job when no task is
left, and waits only for the workers that are inside it. So a worker that never got a core costs
nothing, and a lost wake-up costs only speed.

On a busy machine a worker may lose its core in the middle of a task, for a whole time slice. After
such a stall callers work alone for a while, which grows if stalls keep coming.
"""

from collections.abc import Callable
from ctypes import Structure, c_int32, sizeof

from tvm import tirx

from ...ir.scalars import Expr, all_of, any_of, clamp, const, equal, maximum, minimum, select
from ...ir.targets import target_architecture
from ...runtime.native.abi import Word, fields
from ..code import At, Code, Routine, Variable
from .cores import CpuSet, process_affinity
from .memory import new_workspace, release_all
from .records import CURRENT, MOST_THREADS, SCRATCH_SLOTS, Workspace, current

# The bits of `Pool.state`, which also counts the workers inside the job.
_OPEN, _AWAITED, _INSIDE = 1, 2, 4
_TASKS_PER_THREAD, _MOST_TASKS = 4, 64
_SPIN_NANOSECONDS = 200_000  # about the longest serial stretch between two loops of one model
_STALL_NANOSECONDS = 1_500_000
_SHORTEST_REST, _LONGEST_REST, _CALM_JOBS = 4_000_000, 1_000_000_000, 256
_WORKER_BYTES = 1 << 22
_MONOTONIC, _SET_MASK, _THIS_THREAD, _USAGE_WORDS = 1, 2, 1, 18
_Semaphore = Word * 8
_LINE = 8  # words that threads write apart from each other lie in cache lines of their own


class _Pool(Structure):
    _fields_ = [
        *fields(calls=Word * _LINE),
        *fields("is_taken", "workers", "sleepers", "rest", "rest_end", "stalled_job"),
        *fields("callers_core", "was_preempted"),
        *fields("jobs", "state", "seats", "function", "closure", "threads", "rounds", "failed"),
        *fields(wake=_Semaphore, done=_Semaphore, taken=Word * (_LINE * MOST_THREADS)),
    ]


class Tasks(Structure):
    """TVM's `TVMParallelGroupEnv`."""

    _fields_ = fields("barrier", count=c_int32)


POOL = Variable("tse.pool", _Pool)


def count_call(c: Code, change: int) -> None:
    """Notes that a call starts or ends, since each that is running keeps a core from the pool."""
    c.atomic("add", c.variable(POOL).field("calls"), change)


def is_awake(c: Code) -> Expr:
    """Whether some worker is awake, as far as can be told without having the pool."""
    pool = c.variable(POOL)
    return c.atomic_read(pool.field("workers")) > c.atomic_read(pool.field("sleepers"))


@Routine
def thread_count(c: Code) -> None:
    """The threads that a loop of the current call gets now."""
    work, others = current(c), c.atomic_read(c.variable(POOL).field("calls")) - 1
    c.give(clamp(maximum(work.cores, work.threads) - others, 1, work.threads))


def _now(c: Code) -> Expr:
    time = c.new(Word, 2)
    c.invoke("clock_gettime", _MONOTONIC, time)
    return c.let(time[0] * 10**9 + time[1])


def _spin(c: Code, is_over: Callable[[], Expr]) -> None:
    """Spins until `is_over`, for a short while at most."""
    with c.unless(is_over()):
        end = _now(c) + _SPIN_NANOSECONDS
        with c.repeat(lambda: all_of(~is_over(), _now(c) < end)):
            if target_architecture() == "x86_64":
                c.run(tirx.call_llvm_intrin("void", "llvm.x86.sse2.pause"))


def _sleep(c: Code, semaphore: Expr) -> None:
    with c.repeat(lambda: c.invoke("sem_wait", semaphore, result="int32")):
        pass  # a signal has interrupted it


def _run_task(c: Code, function: Expr, closure: Expr, number: Expr, count: Expr) -> Expr:
    tasks = c.new(Tasks)
    tasks.count = count
    return c.invoke(function, number, tasks, closure, result="int32")


@Routine
def _work_on_job(c: Code, seat: Expr) -> None:
    """Runs a seat's own tasks, which keeps the same rows on one core, and then those of others."""
    pool = c.variable(POOL)
    function, closure, threads, rounds = pool.function, pool.closure, pool.threads, pool.rounds
    with c.loop(0, threads) as step:
        owner = c.let(tirx.truncmod(seat + step, threads))
        taken = pool.field("taken") + 8 * _LINE * owner
        with c.repeat(lambda: c.atomic_read(taken) < rounds):
            turn = c.atomic("add", taken, 1)
            with c.if_(turn < rounds):
                with c.if_(
                    _run_task(c, function, closure, turn * threads + owner, rounds * threads)
                ):
                    c.atomic_write(pool.field("failed"), 1)


def _preemptions(c: Code) -> Expr:
    """How often this thread has lost its core."""
    usage = c.unset(_USAGE_WORDS)
    c.invoke("getrusage", _THIS_THREAD, usage)
    return usage[_USAGE_WORDS - 1]


@Routine
def _visit_job(c: Code, preemptions: Expr) -> None:
    """Helps with the job, if that is open and has a seat."""
    pool = c.variable(POOL)
    with c.repeat():
        state = c.atomic_read(pool.field("state"))
        c.give_unless(state & _OPEN)
        with c.if_(c.swap_if_equal(pool.field("state"), state, state + _INSIDE)):
            c.leave_loop()
    seat = c.atomic("add", pool.field("seats"), 1)
    with c.if_(seat < pool.threads):
        _work_on_job(c, seat)
    with c.if_(equal(c.atomic("sub", pool.field("state"), _INSIDE), _INSIDE + _AWAITED)):
        pool.was_preempted = _preemptions(c) > preemptions
        c.invoke("sem_post", pool.field("done"))


def _own_core(c: Code) -> Expr:
    return c.invoke("sched_getcpu", result="int32")


@Routine
def _move_off(c: Code, core: Expr) -> None:
    """Gives this thread the process's cores, and first moves it off one unless that is -1. Linux
    may wake a thread on its waker's core although another is idle, as in a virtual machine."""
    mask, is_known = process_affinity(c)
    c.give_unless(is_known)
    with c.if_(all_of(core >= 0, core < 8 * sizeof(CpuSet))):
        allowed = mask[core >> 6]
        mask[core >> 6] = allowed & ~(const(1) << (core & 63))
        c.invoke("sched_setaffinity", 0, sizeof(CpuSet), mask)
        mask[core >> 6] = allowed
    c.invoke("sched_setaffinity", 0, sizeof(CpuSet), mask)


@Routine
def worker(c: Code, work: At[Workspace]) -> None:
    pool = c.variable(POOL)
    _move_off(c, -1)  # the thread that has started it may be pinned
    c.invoke("pthread_setname_np", c.invoke("pthread_self"), "tvm-sparse")
    c.variable(CURRENT)[0] = work
    preemptions = c.cell(_preemptions(c))
    with c.repeat():
        seen = c.atomic_read(pool.field("jobs"))

        def has_news() -> Expr:
            return ~equal(c.atomic_read(pool.field("jobs")), seen)

        def is_in_the_way() -> Expr:
            return equal(_own_core(c), c.atomic_read(pool.field("callers_core")))

        with c.if_(is_in_the_way()):
            _move_off(c, _own_core(c))
            preemptions.set(_preemptions(c))
        with c.unless(is_in_the_way()):
            _visit_job(c, preemptions.get())
        preemptions.set(_preemptions(c))
        work.scratch_depth = 0
        with c.if_(work.held_bytes > _WORKER_BYTES):
            release_all(c, work)
        _spin(c, lambda: any_of(has_news(), is_in_the_way()))
        # A worker that only ever finds jobs full is one too many.
        is_spare = c.atomic_read(pool.field("seats")) > c.atomic_read(pool.field("threads"))
        with c.if_(any_of(~has_news(), is_spare, is_in_the_way())):
            c.atomic("add", pool.field("sleepers"), 1)
            _sleep(c, pool.field("wake"))


@Routine
def reset_pool(c: Code) -> None:
    """Empties the pool: at first, and in a forked child, which has none of its parent's threads."""
    pool = c.variable(POOL)
    c.invoke("memset", pool, 0, _Pool.wake.offset)
    for name in ("wake", "done"):
        c.invoke("sem_init", pool.field(name), 0, 0)


@Routine
def prepare_pool(c: Code) -> None:
    reset_pool(c)
    c.invoke("pthread_atfork", 0, 0, reset_pool.address(c))


@Routine
def _start_worker(c: Code) -> None:
    """Starts a worker that takes no signals, and gives 1 if it could."""
    work = new_workspace(c, SCRATCH_SLOTS, 0)
    c.give_unless(work)
    thread, every, earlier = c.new(Word), c.new(Word, 16), c.new(Word, 16)
    c.invoke("sigfillset", every)
    c.invoke("pthread_sigmask", _SET_MASK, every, earlier)
    failure = c.invoke("pthread_create", thread, 0, worker.address(c), work, result="int32")
    c.invoke("pthread_sigmask", _SET_MASK, earlier, 0)
    with c.if_(failure):
        c.invoke("free", work)
        c.give()
    c.invoke("pthread_detach", thread[0])
    c.give(True)


@Routine
def _call_workers(c: Code, wanted: Expr) -> None:
    """Wakes or starts workers until this many are awake."""
    pool = c.variable(POOL)
    sleepers = c.atomic_read(pool.field("sleepers"))
    missing = c.let(wanted - (pool.workers - sleepers))
    with c.loop(0, minimum(missing, sleepers)):
        c.atomic("sub", pool.field("sleepers"), 1)
        c.invoke("sem_post", pool.field("wake"))
    with c.loop(sleepers, missing):
        c.atomic("add", pool.field("workers"), _start_worker(c))


@Routine
def _await_workers(c: Code, finish: Expr) -> None:
    """Waits for the workers inside the job. That is a stall if it costs more than they can have
    saved this call."""
    pool = c.variable(POOL)
    _spin(c, lambda: equal(c.atomic_read(pool.field("state")), 0))
    c.give_unless(c.atomic("add", pool.field("state"), _AWAITED))
    _sleep(c, pool.field("done"))  # which leaves this core to a worker that has lost its own
    c.give_unless(pool.was_preempted)  # it has had page faults, say, as the caller would have
    now = _now(c)
    with c.if_(now - finish > maximum(current(c).shared_time, _STALL_NANOSECONDS)):
        longer = clamp(8 * pool.rest, _SHORTEST_REST, _LONGEST_REST)
        pool.rest = select(pool.jobs - pool.stalled_job < _CALM_JOBS, longer, _SHORTEST_REST)
        pool.stalled_job = pool.jobs
        c.atomic_write(pool.field("rest_end"), now + pool.rest)


@Routine
def launch(c: Code, function: Expr, closure: Expr) -> None:
    """`TVMBackendParallelLaunch`. While another call has the pool, the caller works alone."""
    pool, threads, start = c.variable(POOL), thread_count(c), _now(c)
    is_alone = c.cell(any_of(threads < 2, start < c.atomic_read(pool.field("rest_end"))))
    with c.unless(is_alone.get()):
        is_alone.set(~c.swap_if_equal(pool.field("is_taken"), 0, 1))
    with c.if_(is_alone.get()):
        c.give(_run_task(c, function, closure, const(0), const(1)))
    pool.function, pool.closure, pool.failed = function, closure, 0
    pool.rounds = clamp(tirx.truncdiv(const(_MOST_TASKS), threads), 1, _TASKS_PER_THREAD)
    c.atomic_write(pool.field("threads"), threads)
    c.atomic_write(pool.field("seats"), 1)
    c.atomic_write(pool.field("callers_core"), maximum(_own_core(c), 0))
    with c.loop(0, threads) as seat:
        pool.taken[_LINE * seat] = 0
    c.atomic_write(pool.field("state"), _OPEN)
    c.atomic_write(pool.field("jobs"), pool.jobs + 1)
    _call_workers(c, threads - 1)
    _work_on_job(c, 0)
    work, finish = current(c), _now(c)
    work.shared_time += finish - start
    with c.if_(c.atomic("sub", pool.field("state"), _OPEN) > _OPEN):
        _await_workers(c, finish)
    failed = pool.failed
    c.atomic_write(pool.field("is_taken"), 0)
    c.give(0 - failed)
