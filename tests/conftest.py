import signal

from gpu_support import cupy, engine, stand_in  # noqa: F401  (fixtures)

# A shell starts background jobs with Ctrl-C ignored, which the tests that send it would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
