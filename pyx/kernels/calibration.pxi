# The inner loops of quantising, which NumPy would take a row at a time. They run on the calling thread.
# Arrays are packed, and float32 unless said.

def add_to_histograms(values, bin_of_bits, int dropped_bits, histograms):
    """[channel, value] into [channel, 256]. `bin_of_bits` is uint8, and is indexed by a float's leading bits."""
    cdef const unsigned* bits = <const unsigned*><size_t>address(values)
    cdef const unsigned char* table = <const unsigned char*><size_t>address(bin_of_bits)
    cdef float* target = <float*><size_t>address(histograms)
    cdef idx channels = values.shape[0], count = values.shape[1], channel, i
    cdef unsigned[4][256] counts  # several, since neighbours share a bin and would wait for each other
    with nogil:
        for channel in range(channels):
            memset(counts, 0, sizeof(counts))
            for i in range(count):
                counts[i & 3][table[bits[channel * count + i] >> dropped_bits]] += 1
            for i in range(256):
                target[channel * 256 + i] += counts[0][i] + counts[1][i] + counts[2][i] + counts[3][i]


cdef inline void add_multiple(float* target, const float* source, float factor, idx count) noexcept nogil:
    cdef idx i
    for i in range(count):
        target[i] += factor * source[i]


def factorize_panel(panel):
    """Turns the first rows of a symmetric matrix into those of its upper Cholesky factor."""
    cdef float* rows = <float*><size_t>address(panel)
    cdef idx count = panel.shape[0], width = panel.shape[1], k, i
    cdef float* row
    cdef float root
    with nogil:
        for k in range(count):
            row = rows + k * width
            for i in range(k):
                add_multiple(row, rows + i * width, -rows[i * width + k], width)
            root = sqrt(row[k])
            for i in range(width):
                row[i] = row[i] / root if i >= k else 0


def round_with_feedback(targets, weights, feedback, float limit, errors):
    """Rounds the rows of `targets` from the last up, each after adding its `feedback` of the later rows' errors."""
    cdef float* steps = <float*><size_t>address(targets)
    cdef const float* exact = <const float*><size_t>address(weights)
    cdef const float* shares = <const float*><size_t>address(feedback)
    cdef float* lost = <float*><size_t>address(errors)
    cdef idx count = targets.shape[0], width = targets.shape[1], k, i
    with nogil:
        for k in range(count - 1, -1, -1):
            for i in range(k + 1, count):
                add_multiple(steps + k * width, lost + i * width, shares[k * count + i], width)
            for i in range(k * width, (k + 1) * width):
                steps[i] = rintf(min(max(steps[i], -limit), limit))
                lost[i] = exact[i] - steps[i]
