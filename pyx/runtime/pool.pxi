# The workers. A caller hires free ones for the length of its call, lowest first, so that lanes keep their threads
# from call to call. Nobody ever waits for a free worker, which is why calls can nest.

cdef enum:
    FREE = 0
    PROMPT_NS = 1_000_000  # a worker spins between calls only while they follow each other this closely


cdef struct Worker:
    # FREE, or host * MAX_LANES + lane, where `host` is the worker whose team the caller uses: the first it hired.
    padded_word post
    Team* team  # set once the thread is started
    Sleeper sleeper
    atomic_word kernel_id


cdef struct Duty:  # a worker's private view
    Worker* worker
    uint64_t post
    uint32_t generation
    bint prompt


cdef Worker workers[MAX_LANES]
cdef atomic_word pool_size = 0  # workers that callers share; a call with more lanes than that adds its own
cdef atomic_word workers_used = 0  # one past the highest ever hired


cdef bint has_step(void* subject) noexcept nogil:
    """Whether the worker's lane has a step that it has not seen, which the duty then describes."""
    cdef Duty* duty = <Duty*>subject
    cdef uint64_t post = word_load(&duty.worker.post.value)
    if post == FREE:
        duty.post = FREE
        return False
    cdef uint32_t generation = generation_of(word_load(&workers[post // MAX_LANES].team.cells[post % MAX_LANES].value))
    if post == duty.post and generation == duty.generation:
        return False
    # The second look proves that the generation is not from another call, in which the lane is someone else's.
    if word_load(&duty.worker.post.value) != post:
        return False
    duty.post, duty.generation = post, generation
    return True


cdef bint has_news(void* subject) noexcept nogil:
    """Whether the worker has a step, or has just been dismissed."""
    cdef Duty* duty = <Duty*>subject
    cdef bint was_hired = duty.post != FREE
    return has_step(duty) or (was_hired and duty.post == FREE)


cdef void await_step(Duty* duty) noexcept nogil:
    cdef int64_t start = now_ns()
    cdef bint between_calls
    if spin_until(has_news, duty) and duty.post != FREE:
        return
    between_calls = duty.post == FREE
    if not (between_calls and duty.prompt and spin_until(has_step, duty)):
        while not has_step(duty):
            sleep_unless(&duty.worker.sleeper, may_have_step, duty, 0)
    if between_calls:
        duty.prompt = now_ns() - start < PROMPT_NS


cdef bint may_have_step(void* duty) noexcept nogil:
    """`has_step`, leaving the duty as it is."""
    cdef Duty copy = (<Duty*>duty)[0]
    return has_step(&copy)


cdef void* serve(void* worker) noexcept nogil:
    cdef Duty duty = Duty(<Worker*>worker, FREE, 0, True)
    cdef uint64_t forks_at_start = forks
    thread_set_name("blockdnn")
    word_store(&duty.worker.kernel_id, thread_kernel_id())
    fp_set(FP_KERNELS)
    while forks == forks_at_start:  # a Python task may fork, and return in the child
        await_step(&duty)
        work(workers[duty.post // MAX_LANES].team, duty.post % MAX_LANES, duty.generation, NULL)
    return NULL


cdef bint ensure_started(idx index) noexcept nogil:
    """The caller must have hired the worker. False if the system has no thread to give."""
    cdef Worker* worker = &workers[index]
    if worker.team:
        return True
    worker.team = <Team*>aligned_zeros(sizeof(Team))
    if not worker.team:
        return False
    semaphore_init(&worker.team.leader.semaphore)
    semaphore_init(&worker.sleeper.semaphore)
    if not thread_start(serve, worker):
        free(worker.team)
        worker.team = NULL
    return worker.team != NULL


cdef struct Crew:  # a caller's private view
    Team* team  # NULL while it is alone
    idx lanes  # itself and those it has hired
    idx wanted


cdef void hire(Crew* crew) noexcept nogil:
    cdef idx index, host, used
    cdef atomic_word* post
    for index in range(max(<idx>word_load(&pool_size), crew.wanted - 1)):
        if crew.lanes >= crew.wanted:
            return
        post = &workers[index].post.value
        if word_load(post) != FREE:
            continue
        used = word_load(&workers_used)
        while used <= index and not word_replace(&workers_used, used, index + 1):
            used = word_load(&workers_used)
        host = crew.team.members[1] if crew.team else index
        if not word_replace(post, FREE, host * MAX_LANES + crew.lanes):
            continue
        if not ensure_started(index):
            word_store(post, FREE)
            crew.wanted = crew.lanes
            return
        if not crew.team:
            crew.team = workers[index].team
            word_store(&crew.team.cancelled, False)
        crew.team.members[crew.lanes] = index
        crew.lanes += 1


cdef void dismiss(Crew* crew) noexcept nogil:
    cdef idx lane
    for lane in range(crew.lanes - 1, 0, -1):  # the host last: its team goes with it
        word_store(&workers[crew.team.members[lane]].post.value, FREE)


cdef void forget_workers() noexcept nogil:
    """In a forked child. The teams are left alone, as the forking thread may be inside one."""
    global forks, main_thread, workers_used, entering_python
    memset(workers, 0, workers_used * sizeof(Worker))
    workers_used = entering_python = 0
    forks += 1
    main_thread = thread_self()


if pthread_atfork(NULL, NULL, forget_workers):
    raise MemoryError

MAX_THREADS = MAX_LANES


def set_pool_threads(idx threads):
    """Let callers share `threads - 1` workers. Each starts when first needed; one no longer needed sleeps."""
    word_store(&pool_size, checked_lanes(threads) - 1)


def start_workers(idx count):
    """Start the first `count` workers now, and return the operating system's ids of those that it could start."""
    cdef Crew crew = Crew(NULL, 1, checked_lanes(count + 1))
    cdef idx index, started = 0
    with nogil:
        while started < count:
            if word_load(&workers[started].kernel_id):
                started += 1
            elif word_load(&workers[started].post.value) != FREE:
                sched_yield()  # it is hired, so it is on its way
            elif crew.wanted > count:
                dismiss(&crew)
                crew = Crew(NULL, 1, count + 1)
                hire(&crew)
            else:
                break
        dismiss(&crew)
    return [word_load(&workers[index].kernel_id) for index in range(started)]


cdef idx checked_lanes(idx lanes) except -1:
    if not 1 <= lanes <= MAX_LANES:
        raise ValueError(f"the number of lanes must be from 1 to {MAX_THREADS}, got {lanes}")
    return lanes
