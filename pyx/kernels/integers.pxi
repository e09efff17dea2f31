# What products of bytes need around `multiply`.

cdef void widen_source(Product* product, idx pixels, float* scratch, bint done_already) noexcept nogil:
    """Each run becomes two: its even bytes as shorts, and its odd ones."""
    cdef Planes source = product.source
    cdef idx plane = padded_plane(pixels), run, i
    cdef vec x
    for run in range(0 if done_already else product.full_runs + product.short_runs):
        for i in range(pixels):
            x = v_load(source.data + run * source.plane + i * LANES)
            v_store(scratch + 2 * run * plane + i * LANES, v_even_bytes(x))
            v_store(scratch + (2 * run + 1) * plane + i * LANES, v_odd_bytes(x))
    product.source = planes(scratch, plane)
    product.full_runs *= 2
    product.short_runs *= 2


cdef void multiply_bytes(const Product* product, idx pixels, idx blocks) noexcept nogil:
    """If the epilogue has more to do than a tile can, values that are to become codes wait at the scratch's start."""
    cdef const Integers* n = product.integers
    cdef Product part = product[0]
    cdef idx block = 0, columns, j, stretch = ceil_div(pixels, ceil_div(pixels + 1, sparse_floats() // (4 * LANES)))
    cdef Range share
    cdef float* values
    if ends_in_registers(n, product.epilogue) or not (n.target.tensor.slot or n.residual.tensor.slot):
        multiply(product, pixels, blocks)
        return
    part.target = planes(<float*>product.task.scratch, stretch * LANES) if n.target.tensor.slot else product.target
    while block < blocks:
        columns = strip_width(product.dot, blocks - block, stretch)
        part.block, part.weights = product.block + block, product.weights + block * product.weight_step
        part.factors.data = product.factors.data + block * product.factors.plane
        part.next_weights = <const float*>weights_after(product, block + columns, blocks)
        share = between(0, 0)
        while share.stop < pixels:
            share = between(share.stop, min(share.stop + stretch, pixels))
            part.source.data = product.source.data + share.start * product.pixel_step
            part.pixel = product.pixel + share.start
            if not n.target.tensor.slot:
                part.target.data = product.target.data + block * product.target.plane + share.start * LANES
            multiply(&part, share.stop - share.start, columns)
            for j in range(columns):
                values = part.target.data + j * part.target.plane
                if n.residual.tensor.slot and n.residual_is_late:
                    decode(values, locate_codes(part.task, &n.residual, part.block + j, part.pixel),
                           share.stop - share.start, &n.residual, True)
                if n.target.tensor.slot:
                    encode(locate_codes(part.task, &n.target, part.block + j, part.pixel), values,
                           share.stop - share.start, &n.target, NULL)
        block += columns
