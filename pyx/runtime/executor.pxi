# The caller's side of a call: it leads its crew through the steps, and works on them too.

cdef void run_alone(const Job* job, Watch* watch) noexcept nogil:
    cdef Task task
    cdef idx index
    task.previous = -1
    for index in range(job.step.tasks):
        if interrupted(watch):
            return
        run_task(job, &task, 0, index)


cdef void run_together(const Job* job, Team* team, idx lanes, Watch* watch) noexcept nogil:
    cdef idx lane
    publish(team, job, lanes)
    full_fence()
    for lane in range(1, lanes):
        wake(&workers[team.members[lane]].sleeper)
    work(team, 0, team.generation, watch)
    if spin_until(step_is_over, team):
        return
    while not step_is_over(team) and watch.forks == forks:
        sleep_unless(&team.leader, step_is_over, team, POLL_NS)
        if interrupted(watch):
            word_store(&team.cancelled, True)


cdef void run_steps(Job* job, const Step* steps, idx count, idx lanes, double* seconds, Watch* watch) noexcept nogil:
    """`job` holds what the steps have in common. Afterwards the watch tells whether they were cut short."""
    cdef Crew crew = Crew(NULL, 1, lanes)
    cdef int64_t start = 0
    cdef idx index
    start_watch(watch)
    fp_set(FP_KERNELS)
    for index in range(count):
        if seconds:
            start = now_ns()
        job.step = steps[index]
        if crew.lanes < min(crew.wanted, job.step.tasks):
            hire(&crew)  # at every step, since another call may have ended
        if crew.lanes > 1 and job.step.tasks > 1:
            run_together(job, crew.team, min(crew.lanes, job.step.tasks), watch)
        else:
            run_alone(job, watch)
        if seconds:
            seconds[index] += (now_ns() - start) * 1e-9
        if watch.error or watch.forks != forks:
            break
    if watch.forks == forks:
        dismiss(&crew)
    fp_set(watch.caller_mode)
