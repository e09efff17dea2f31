# A hash of memory that others can write, fast enough to take on every call.

# `pieces` is uint64 [count][2]: an address and a count of bytes. Task i writes sums[i].
cdef struct Checksum:
    Slot pieces, sums
    idx count

cdef enum:
    HASH_WORDS = 16


cdef inline void absorb(uint64_t* state, const char* data) noexcept nogil:
    """Each step is one-to-one in the state and in the word, so no single change can cancel, and order counts."""
    cdef uint64_t mixed, word
    cdef int k
    for k in range(HASH_WORDS):
        memcpy(&word, data + k * sizeof(word), sizeof(word))
        mixed = state[k] + word
        mixed ^= mixed >> 29
        state[k] = mixed + (mixed << 13)


cdef void checksum_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Checksum* p = <const Checksum*>parameters
    cdef const uint64_t* piece = <const uint64_t*>task.operands[p.pieces] + 2 * task.index
    cdef const char* data = <const char*><size_t>piece[0]
    cdef uint64_t[HASH_WORDS] state, words
    cdef uint64_t total = 0
    cdef size_t whole = piece[1] // sizeof(words), i
    cdef int k
    memset(state, 0, sizeof(state))
    for i in range(whole):
        prefetch_floats(<const float*>(data + i * sizeof(words) + 4096), sizeof(words) // sizeof(float))
        absorb(state, data + i * sizeof(words))
    memset(words, 0, sizeof(words))
    memcpy(words, data + whole * sizeof(words), piece[1] % sizeof(words))
    absorb(state, <const char*>words)
    for k in range(HASH_WORDS):
        total = (total ^ total >> 32 ^ state[k]) * 0x9E3779B97F4A7C15ULL
    (<uint64_t*>task.operands[p.sums])[task.index] = total


def checksum(Checksum p):
    return step(checksum_task, &p, sizeof(p), p.count, 0)
