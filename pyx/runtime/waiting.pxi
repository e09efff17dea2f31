# How a thread waits for another: it spins for a bounded time, then sleeps.

cdef enum:
    QUIET_SPIN_NS = 5_000  # after this a spinning thread offers its core to others
    SPIN_NS = 100_000


cdef struct Sleeper:
    atomic_word asleep
    os_semaphore semaphore


ctypedef bint (*Condition)(void* subject) noexcept nogil


cdef inline bint spin_until(Condition condition, void* subject) noexcept nogil:
    """Whether the condition came true in time."""
    if condition(subject):
        return True
    cdef int64_t start = now_ns(), waited = 0
    cdef int _
    while waited < SPIN_NS:
        if waited > QUIET_SPIN_NS:
            sched_yield()
        for _ in range(32):
            if condition(subject):
                return True
            cpu_relax()
        waited = now_ns() - start
    return False


cdef void sleep_unless(Sleeper* sleeper, Condition condition, void* subject, int64_t timeout_ns) noexcept nogil:
    """May return early. The flag is raised before the last look, so either that look or `wake` sees the other."""
    word_store(&sleeper.asleep, True)
    full_fence()
    if not condition(subject):
        semaphore_take(&sleeper.semaphore, timeout_ns)
    word_store(&sleeper.asleep, False)


cdef inline void wake(Sleeper* sleeper) noexcept nogil:
    """Call after making the sleeper's condition true, with a fence or a read-modify-write in between."""
    if word_load(&sleeper.asleep) and word_replace(&sleeper.asleep, True, False):
        semaphore_post(&sleeper.semaphore)
