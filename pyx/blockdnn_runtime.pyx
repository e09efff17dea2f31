"""The compute pool, and the executor that runs lists of native steps on it."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from task cimport Kernel, Task, idx

import atexit
import threading

include "runtime/os.pxi"
include "runtime/waiting.pxi"
include "runtime/watch.pxi"
include "runtime/team.pxi"
include "runtime/pool.pxi"
include "runtime/executor.pxi"
include "runtime/routine.pxi"
include "runtime/callbacks.pxi"
