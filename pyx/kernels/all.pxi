# Every kernel, in dependency order. Each ISA's module is this one text, compiled with that ISA's flags.
#
# A `def` turns a dict of parameters into a step: (kernel address, parameter bytes, tasks, scratch bytes).
# Nothing here checks shapes; the operators' `infer` has done so.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, NAN, cosf, floorf, rintf, sinf, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from simd cimport *
from task cimport Kernel, Slot, Task, idx

include "common.pxi"
include "activation.pxi"
include "slopes.pxi"
include "epilogue.pxi"
include "codes.pxi"
include "product.pxi"
include "gemm.pxi"
include "narrow.pxi"
include "sparse.pxi"
include "layout.pxi"
include "reductions.pxi"
include "scans.pxi"
include "pack.pxi"
include "integers.pxi"
include "shorts.pxi"
include "conv.pxi"
include "winograd_transforms.pxi"
include "winograd_guard.pxi"
include "winograd.pxi"
include "winograd_stem.pxi"
include "depthwise.pxi"
include "resample.pxi"
include "band.pxi"
include "sampling.pxi"
include "elementwise.pxi"
include "channels.pxi"
include "matmul.pxi"
include "recurrent.pxi"
include "weight_gradient.pxi"
include "training.pxi"
include "chain.pxi"
include "calibration.pxi"
include "checksum.pxi"

lanes = LANES
stem_tile, bundle_rows, most_halves, most_links = STEM_TILE, BUNDLE, MOST_HALVES, MOST_LINKS
max_integer_weight = MAX_INTEGER_WEIGHT
has_vnni = cpu_has_vnni()
tile_rows = 2 * ROWS_3 if ROWS_4 else ROWS_2  # a count of pixels that the usual tiles divide
