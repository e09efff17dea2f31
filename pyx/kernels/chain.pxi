# Several steps as one. Task i of each needs only task i of those before it, whose data it then finds in cache.

cdef struct Link:
    size_t kernel
    idx offset  # bytes from the chain to this step's parameters

cdef enum:
    MOST_LINKS = 12

cdef struct Chain:
    Link[MOST_LINKS] links
    idx count, tasks, share


cdef void chain_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Chain* p = <const Chain*>parameters
    cdef Range share = piece(p.tasks, p.share, task.index)
    cdef Task own = task[0]
    cdef idx index, i
    own.previous = -1
    for index in range(share.start, share.stop):
        own.index = index
        for i in range(p.count):
            (<Kernel>p.links[i].kernel)(<const char*>parameters + p.links[i].offset, &own)


def chain(list steps, idx share):
    """The steps have equally many tasks, of which the chain takes `share` at a time."""
    cdef Chain p
    assert len(steps) <= MOST_LINKS and len({tasks for _, _, tasks, _ in steps}) == 1
    p.count, p.tasks, p.share, rest = len(steps), steps[0][2], share, b""
    for i, (kernel, parameters, _, _) in enumerate(steps):
        p.links[i] = Link(kernel, sizeof(p) + len(rest))
        rest += parameters + bytes(-len(parameters) % 8)
    kernel, parameters, tasks, _ = step(chain_task, &p, sizeof(p), ceil_div(p.tasks, share), 0)
    return kernel, parameters + rest, tasks, max([scratch for _, _, _, scratch in steps])
