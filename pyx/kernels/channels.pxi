# Channels of blocked tensors moved to other lanes: joins, splits and shuffles that are not whole blocks.

# `moves` is int32 [count][2 + LANES]: the target block, the source block and, for each target lane, its
# source lane or -1 to leave it. A block's moves are adjacent.
cdef struct Shuffle:
    Tensor source, target
    Slot moves
    idx count, pixels, task_pixels


cdef void shuffle_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Shuffle* p = <const Shuffle*>parameters
    cdef Range pixels = piece(p.pixels, p.task_pixels, task.index)
    cdef const int* move = <const int*>task.operands[p.moves]
    cdef const float* source
    cdef float* target
    cdef ivec lanes
    cdef idx _, i
    cdef int lane
    cdef bint whole
    for _ in range(p.count):
        target = locate(task, p.target, move[0], pixels.start).data
        source = locate(task, p.source, move[1], pixels.start).data
        lanes, whole = v_load_indices(move + 2), True
        for lane in range(LANES):
            whole &= move[2 + lane] >= 0
        if whole:
            for i in range(pixels.stop - pixels.start):
                v_store(target + i * LANES, v_permute(v_load(source + i * LANES), lanes))
        else:
            for i in range(pixels.stop - pixels.start):
                v_store(target + i * LANES, v_where_index(lanes, v_permute(v_load(source + i * LANES), lanes),
                                                          v_load(target + i * LANES)))
        move += 2 + LANES


def shuffle(Shuffle p):
    return step(shuffle_task, &p, sizeof(p), ceil_div(p.pixels, p.task_pixels), 0)
