# Products of two plain, strided stacks of matrices, as in attention. Both sides are packed by the task.

cdef struct Matrices:
    Slot slot
    idx outer_step, inner_step, row_step, column_step

cdef struct MatrixProduct:
    Matrices left, right
    Slot target  # contiguous
    idx outer, inner, rows, depth, columns
    idx task_rows


cdef inline const float* matrix_of(const Task* task, const Matrices* stack, idx outer, idx inner) noexcept nogil:
    return floats(task, stack.slot) + outer * stack.outer_step + inner * stack.inner_step


cdef void matrix_product_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const MatrixProduct* p = <const MatrixProduct*>parameters
    cdef idx row_tasks = ceil_div(p.rows, p.task_rows), matrix = task.index // row_tasks
    cdef Range rows = piece(p.rows, p.task_rows, task.index % row_tasks), share
    cdef idx count = rows.stop - rows.start, blocks = ceil_div(p.columns, LANES), plane = padded_plane(p.task_rows)
    cdef const float* left = matrix_of(task, &p.left, matrix // p.inner, matrix % p.inner)
    cdef const float* right = matrix_of(task, &p.right, matrix // p.inner, matrix % p.inner)
    cdef float* target = floats(task, p.target) + (matrix * p.rows + rows.start) * p.columns
    cdef float* weights = <float*>task.scratch
    cdef Product product
    cdef idx block
    set_depth(&product, p.depth, 1)
    product.weights = product.next_weights = weights
    product.weight_step, product.epilogue, product.resume = p.depth * LANES, NULL, False
    product.source = planes(weights + blocks * product.weight_step, plane)
    product.target = planes(product.source.data + ceil_div(p.depth, LANES) * plane, plane)
    if task.previous < 0 or task.previous // row_tasks != matrix:
        for block in range(blocks):
            share = piece(p.columns, LANES, block)
            copy_matrix(weights + block * product.weight_step, LANES, right + share.start * p.right.column_step,
                        p.right.row_step, p.right.column_step, p.depth, share.stop - share.start)
    for block in range(ceil_div(p.depth, LANES)):
        share = piece(p.depth, LANES, block)
        copy_matrix(product.source.data + block * plane, LANES,
                    left + rows.start * p.left.row_step + share.start * p.left.column_step, p.left.row_step,
                    p.left.column_step, count, share.stop - share.start)
    multiply(&product, count, blocks)
    for block in range(blocks):
        share = piece(p.columns, LANES, block)
        copy_matrix(target + share.start, p.columns, product.target.data + block * plane, LANES, 1, count,
                    share.stop - share.start)


def matrix_product(MatrixProduct p):
    cdef idx blocks = ceil_div(p.columns, LANES)
    scratch = blocks * p.depth * LANES + (blocks + ceil_div(p.depth, LANES)) * padded_plane(p.task_rows)
    return step(matrix_product_task, &p, sizeof(p), p.outer * p.inner * ceil_div(p.rows, p.task_rows), scratch)
