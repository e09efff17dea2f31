# Python code on the workers.

cdef struct Callback:
    PyObject* function
    PyObject* errors  # a list
    uint64_t caller
    sigset_t signals  # the caller's mask, which processes that the function starts must inherit


cdef atomic_word exiting = False
cdef atomic_word entering_python = 0  # threads that have passed the check of `exiting` and want the GIL


cdef void call_function(const Callback* callback) noexcept with gil:
    word_add(&entering_python, -1)
    try:
        (<object>callback.function)()
    except BaseException as error:
        (<list>callback.errors).append(error)


cdef void callback_kernel(const void* parameters, const Task* task) noexcept nogil:
    cdef const Callback* callback = <const Callback*>parameters
    cdef sigset_t signals
    word_add(&entering_python, 1)
    if word_load(&exiting) and thread_self() != callback.caller:
        word_add(&entering_python, -1)
        return
    signals_get(&signals)
    signals_set(&callback.signals)
    fp_set(FP_DEFAULT)
    call_function(callback)
    fp_set(FP_KERNELS)
    signals_set(&signals)


def call_on_lanes(function, idx lanes):
    """Call `function()` on up to `lanes` threads at once, wait for all, and raise the first exception.

    The calls should draw on a common store of work, since a thread may make several of them, and at exit a worker
    makes none.
    """
    # On the heap, since the interpreter ends a daemon thread at exit, and its stack with it.
    cdef Callback* callback = <Callback*>aligned_zeros(sizeof(Callback))
    if not callback:
        raise MemoryError
    errors = []
    callback.function, callback.errors, callback.caller = <PyObject*>function, <PyObject*>errors, thread_self()
    signals_get(&callback.signals)
    cdef Job job
    cdef Step step
    cdef Watch watch
    job.operands, job.scratch, job.scratch_bytes = NULL, NULL, 0
    try:
        step = Step(callback_kernel, callback, checked_lanes(lanes))
        with nogil:
            run_steps(&job, &step, 1, lanes, NULL, &watch)
    finally:
        free(callback)
    raise_interruption(&watch)
    if errors:
        raise errors[0]
    if word_load(&exiting):
        function()  # workers may have taken every call, only to skip it


def keep_workers_out_of_python():
    """A thread that first asks for the GIL while the interpreter is being torn down would crash it."""
    word_store(&exiting, True)
    full_fence()
    with nogil:
        while word_load(&entering_python):
            sched_yield()


atexit.register(keep_workers_out_of_python)
