from .kernels_portable import *  # noqa: F403
from .kernels_portable import __getattr__ as __getattr__
