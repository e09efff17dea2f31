# Declarations of os.h.

cdef extern from "os.h" nogil:
    ctypedef uint64_t atomic_word
    ctypedef struct padded_word:
        atomic_word value
    uint64_t word_load(const atomic_word* word)
    void word_store(atomic_word* word, uint64_t value)
    uint64_t word_add(atomic_word* word, int64_t delta)  # returns the new value
    bint word_replace(atomic_word* word, uint64_t expected, uint64_t value)
    void full_fence()

    const uint64_t FP_DEFAULT, FP_KERNELS
    uint64_t fp_get()
    void fp_set(uint64_t mode)
    void cpu_relax()
    bint cpu_has_avx2()
    bint cpu_has_avx512()

    int64_t now_ns()

    ctypedef struct os_semaphore:
        pass
    void semaphore_init(os_semaphore* semaphore)
    void semaphore_post(os_semaphore* semaphore)
    void semaphore_take(os_semaphore* semaphore, int64_t timeout_ns)

    ctypedef struct sigset_t:
        pass
    void signals_get(sigset_t* mask)
    void signals_set(const sigset_t* mask)
    bint thread_start(void* (*function)(void*) noexcept nogil, void* argument)
    uint64_t thread_self()
    uint64_t thread_kernel_id()
    void thread_set_name(const char* name)
    int sched_yield()
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)


def cpu_features():
    """The instruction sets that both the processor and the operating system support."""
    found = {"avx2": cpu_has_avx2(), "avx512": cpu_has_avx512()}
    return {name for name, supported in found.items() if supported}


cdef void* aligned_zeros(size_t size) noexcept nogil:
    """Memory for `free`, aligned for a `padded_word`; NULL if there is none."""
    cdef void* memory = NULL
    if posix_memalign(&memory, sizeof(padded_word), size + 1):
        return NULL
    return memset(memory, 0, size)
