"""Native code: the thread pool with its executor, and one build of the kernels per instruction set."""
