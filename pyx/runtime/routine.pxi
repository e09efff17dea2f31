cdef struct Address:
    idx base  # -1 if the offset is absolute
    idx offset


cdef inline idx whole_lines(idx size) noexcept nogil:
    return (size + 63) // 64 * 64


@cython.final
@cython.auto_pickle(False)
cdef class Routine:
    """An immutable list of native steps, which any number of threads may run at once.

    steps: (kernel address, parameters, tasks, scratch bytes per lane) for each.
    slots: (base, offset) for each operand. Its address in a call is bases[base] + offset, or offset if base is -1.
    """

    cdef Step* steps
    cdef Address* slots
    cdef char* parameters
    cdef idx step_count, slot_count, base_count, most_tasks
    cdef readonly idx scratch_bytes

    def __cinit__(self, steps, slots):
        steps, slots = list(steps), list(slots)
        self.step_count, self.slot_count = len(steps), len(slots)
        self.steps = <Step*>aligned_zeros(self.step_count * sizeof(Step))
        self.slots = <Address*>aligned_zeros(self.slot_count * sizeof(Address))
        self.parameters = <char*>aligned_zeros(sum([whole_lines(len(step[1])) for step in steps]))
        if not (self.steps and self.slots and self.parameters):
            raise MemoryError

        cdef char* cursor = self.parameters
        cdef bytes parameters
        cdef uintptr_t kernel
        cdef idx index, tasks, scratch_bytes, base, offset
        for index, (kernel, parameters, tasks, scratch_bytes) in enumerate(steps):
            if not kernel or tasks < 0 or scratch_bytes < 0:
                raise ValueError(f"step {index} has kernel {kernel}, {tasks} tasks and {scratch_bytes} scratch bytes")
            memcpy(cursor, <const char*>parameters, len(parameters))
            self.steps[index] = Step(<Kernel>kernel, cursor, tasks)
            cursor += whole_lines(len(parameters))
            self.most_tasks = max(self.most_tasks, tasks)
            self.scratch_bytes = max(self.scratch_bytes, whole_lines(scratch_bytes))
        for index, (base, offset) in enumerate(slots):
            if base < -1:
                raise ValueError(f"slot {index} has base {base}")
            self.slots[index] = Address(base, offset)
            self.base_count = max(self.base_count, base + 1)
        if self.scratch_bytes:
            self.base_count = max(self.base_count, 1)

    def __dealloc__(self):
        free(self.steps)
        free(self.slots)
        free(self.parameters)

    def run(self, bases, idx scratch_offset, idx lanes, double[::1] seconds=None):
        """Run the steps in order without the GIL, each on at most `lanes` threads including this one.

        bases: C-contiguous arrays, or None for those that no step uses.
        scratch_offset: lane k's scratch is at bases[0] + scratch_offset + k * scratch_bytes.
        seconds: each step's wall time is added to its element.
        """
        lanes = min(checked_lanes(lanes), max(self.most_tasks, 1))
        if len(bases) < self.base_count:
            raise ValueError(f"the routine needs {self.base_count} bases, got {len(bases)}")
        if seconds is not None and seconds.shape[0] < self.step_count:
            raise ValueError(f"the routine has {self.step_count} steps, but seconds has room for {seconds.shape[0]}")

        # One block: a view of each base, which keeps it alive, then the operands.
        cdef size_t view_bytes = self.base_count * sizeof(Py_buffer)
        cdef Py_buffer* views = <Py_buffer*>PyMem_Malloc(view_bytes + self.slot_count * sizeof(char*))
        if not views:
            raise MemoryError
        memset(views, 0, view_bytes)
        cdef Job job
        cdef Watch watch
        cdef double* times = NULL if seconds is None else &seconds[0]
        cdef idx index
        try:
            for index in range(self.base_count):
                base = bases[index]
                if base is not None:
                    PyObject_GetBuffer(base, &views[index], PyBUF_SIMPLE)
            job.operands = <char**>(views + self.base_count)
            self.bind(&job, views, scratch_offset, lanes)
            with nogil:
                run_steps(&job, self.steps, self.step_count, lanes, times, &watch)
            raise_interruption(&watch)
        finally:
            for index in range(self.base_count):
                PyBuffer_Release(&views[index])
            PyMem_Free(views)

    cdef int bind(self, Job* job, const Py_buffer* views, idx scratch_offset, idx lanes) except -1:
        cdef idx index, scratch_end = scratch_offset + lanes * self.scratch_bytes
        cdef Address slot
        for index in range(self.slot_count):
            slot = self.slots[index]
            job.operands[index] = <char*>((<uintptr_t>views[slot.base].buf if slot.base >= 0 else 0) + slot.offset)
        job.scratch, job.scratch_bytes = NULL, self.scratch_bytes
        if self.scratch_bytes:
            if scratch_offset < 0 or scratch_end > views[0].len:
                raise ValueError(f"scratch spans bytes {scratch_offset} to {scratch_end} of a base of {views[0].len}")
            job.scratch = <char*>views[0].buf + scratch_offset
        return 0
