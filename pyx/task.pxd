# What the executor and the kernels share. A step is a kernel, its parameters and a count of independent tasks.

ctypedef Py_ssize_t idx
ctypedef int Slot  # an index into Task.operands; slot 0 is NULL

cdef struct Task:
    char** operands  # the address of every slot, for this call
    char* scratch    # private to the lane, aligned to 64 bytes
    idx index
    idx previous     # the task of this step that last used this scratch, or -1

ctypedef void (*Kernel)(const void* parameters, const Task* task) noexcept nogil
