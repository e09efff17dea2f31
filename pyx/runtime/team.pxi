# How the threads of one call share the tasks of a step.
#
# The tasks are cut into tickets, one each unless there are too many. Every lane has a cell,
#     generation (32 bits) | first ticket (16) | end ticket (16),
# which its own thread takes from at the front and idle ones at the back. A step is over when its tickets are done,
# whoever did them. A late thread can claim nothing, since the cells of its generation are empty or gone, and teams
# are never freed. `Team.job` is stable, and may be read, only while the reader has a ticket that it has not reported.

cdef enum:
    MAX_LANES = 1024
    MAX_TICKETS = 0xffff
    NO_TICKET = -1


cdef struct Step:
    Kernel kernel
    void* parameters
    idx tasks


cdef struct Job:
    Step step
    char** operands
    char* scratch  # lane 0's
    idx scratch_bytes


cdef struct Team:
    padded_word unfinished  # tickets
    padded_word cells[MAX_LANES]
    Job job
    atomic_word lanes  # of this step
    atomic_word cancelled
    uint32_t generation
    Sleeper leader
    int members[MAX_LANES]  # the worker of each lane but the first


cdef inline idx ticket_count(const Job* job) noexcept nogil:
    return min(job.step.tasks, <idx>MAX_TICKETS)


cdef inline uint32_t generation_of(uint64_t cell) noexcept nogil:
    return cell >> 32


cdef void publish(Team* team, const Job* job, idx lanes) noexcept nogil:
    """Give each lane a contiguous share. The previous step must be over."""
    cdef uint64_t first, end, tickets = ticket_count(job)
    cdef idx lane
    team.job = job[0]
    team.generation += 1
    word_store(&team.lanes, lanes)
    word_store(&team.unfinished.value, tickets)
    for lane in range(lanes):
        # Rounded up, which favours the leader: it starts first.
        first = (tickets * lane + lanes - 1) // lanes
        end = (tickets * (lane + 1) + lanes - 1) // lanes
        word_store(&team.cells[lane].value, <uint64_t>team.generation << 32 | first << 16 | end)


cdef inline idx claim(Team* team, idx lane, uint32_t generation, bint front) noexcept nogil:
    cdef atomic_word* word = &team.cells[lane].value
    cdef uint64_t cell
    cdef idx first, end
    while True:
        cell = word_load(word)
        first, end = cell >> 16 & MAX_TICKETS, cell & MAX_TICKETS
        if generation_of(cell) != generation or first == end:
            return NO_TICKET
        if word_replace(word, cell, cell + (1 << 16) if front else cell - 1):
            return first if front else end - 1


cdef inline void run_task(const Job* job, Task* task, idx lane, idx index) noexcept nogil:
    task.operands = job.operands
    task.scratch = job.scratch + lane * job.scratch_bytes
    task.index = index
    job.step.kernel(job.step.parameters, task)
    task.previous = index


cdef void run_ticket(Team* team, Task* task, idx lane, idx ticket, Watch* watch) noexcept nogil:
    cdef idx index, first = ticket, end = ticket + 1, tasks = team.job.step.tasks
    if tasks > MAX_TICKETS:
        first, end = tasks * first // MAX_TICKETS, tasks * end // MAX_TICKETS
    for index in range(first, end):
        if watch and interrupted(watch):
            word_store(&team.cancelled, True)
        if word_load(&team.cancelled):
            return
        run_task(&team.job, task, lane, index)


cdef void work(Team* team, idx lane, uint32_t generation, Watch* watch) noexcept nogil:
    """Run this lane's share, then what is left of the others'. Only the leader has a watch."""
    cdef Task task
    cdef idx ticket, done, distance, lanes = word_load(&team.lanes)
    task.previous = -1
    for distance in range(lanes):
        done = 0
        while True:
            ticket = claim(team, (lane + distance) % lanes if distance else lane, generation, distance == 0)
            if ticket == NO_TICKET:
                break
            run_ticket(team, &task, lane, ticket, watch)
            done += 1
        if done and word_add(&team.unfinished.value, -done) == 0:
            wake(&team.leader)
            return


cdef bint step_is_over(void* team) noexcept nogil:
    return word_load(&(<Team*>team).unfinished.value) == 0
