from typing import Any

import numpy as np

lanes: int
tile_rows: int

def address(array: np.ndarray) -> int: ...
def first_strip_width(blocks: int) -> int: ...

# The enums of kernels/*.pxi, and for each kernel a function from the fields of its struct to a step of a `Routine`.
def __getattr__(name: str) -> Any: ...
