# What ends a call early: a signal handler that raises, or a fork from inside the call.

cdef enum:
    POLL_NS = 100_000_000


cdef struct Watch:
    bint polls  # only the main thread runs signal handlers
    int64_t next_poll  # 0 until the first look
    uint64_t caller_mode
    uint64_t forks
    PyObject* error  # owned


cdef uint64_t main_thread = threading.main_thread().ident
cdef uint64_t forks = 0  # between the import and this process; changes only while there is one thread


cdef inline void start_watch(Watch* watch) noexcept nogil:
    watch.polls = thread_self() == main_thread
    watch.next_poll = 0
    watch.caller_mode = fp_get()
    watch.forks = forks
    watch.error = NULL


cdef void run_signal_handlers(Watch* watch) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        Py_INCREF(error)
        watch.error = <PyObject*>error


cdef inline bint interrupted(Watch* watch) noexcept nogil:
    cdef int64_t now
    if watch.polls and not watch.error:
        now = now_ns()
        if now >= watch.next_poll:
            if watch.next_poll:
                fp_set(watch.caller_mode)
                run_signal_handlers(watch)
                fp_set(FP_KERNELS)
            watch.next_poll = now + POLL_NS
    return watch.error != NULL or watch.forks != forks


cdef int raise_interruption(Watch* watch) except -1:
    if watch.error:
        error = <object>watch.error
        Py_DECREF(error)
        raise error
    if watch.forks != forks:
        raise ChildProcessError("this process was forked inside a call, whose other threads stayed in the parent")
    return 0
