"""Data-parallel training. Every rank of `comm` must make the same calls, in the same order. Needs the `mpi` extra."""

import math
import numbers
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from . import Graph, Tensor, get_num_threads, nn, optim, set_num_threads
from .engine import limits
from .engine.errors import ArgumentError, ModelError

MAX_MESSAGE_ELEMENTS = 2**28  # before MPI 4, a count is a 32-bit integer


def share_cores(comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
    """Lower the thread limit to this rank's share of the cores that other ranks may use too."""
    host, cpus = MPI.Get_processor_name(), set(limits.allowed_cpus())
    sharers = sum(other == host and not cpus.isdisjoint(mask) for other, mask in comm.allgather((host, cpus)))
    cores = min(len(limits.physical_cores()), limits.cpu_quota() or math.inf)
    set_num_threads(min(get_num_threads(), max(int(cores / sharers), 1)))


def broadcast_state(
    model: nn.Module | Graph,
    optimizer: optim.Optimizer | None = None,
    *,
    root: int = 0,
    comm: MPI.Intracomm = MPI.COMM_WORLD,
) -> None:
    """Give every rank the `state_dict` of `root`'s model and optimiser."""
    if root not in range(comm.size):
        raise ArgumentError(f"root must be a rank from 0 to {comm.size - 1}, got {root!r}")
    shapes = [(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items()]
    _require_same((shapes, type(optimizer).__name__), "model or optimiser", comm)
    for holder in [model] if optimizer is None else [model, optimizer]:
        # Unlike comm.bcast, pkl5 has no limit of 2 GiB.
        state = pkl5.Intracomm(comm).bcast(holder.state_dict() if comm.rank == root else None, root)
        if comm.rank != root:
            holder.load_state_dict(state)


def average_gradients(parameters: Iterable[Tensor], weight: float = 1, *, comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
    """Replace each `grad` by its mean over the ranks. `weight` is this rank's number of samples, if they differ.

    A missing gradient counts as zero, and stays missing if it is so on every rank that has any weight.
    """
    members = list(parameters)
    _require_same([tuple(member.shape) for member in members], "parameters", comm)
    share = _share(weight, comm)
    if not members:
        raise ArgumentError("there are no parameters to average; an iterator gives them only once")
    present = np.array([share > 0 and member.grad is not None for member in members])
    wanted = np.empty_like(present)
    comm.Allreduce(present, wanted, MPI.LOR)

    # One message, without the parameters that are frozen or unused everywhere.
    sizes = [member.numel() * bool(used) for member, used in zip(members, wanted)]
    message = np.zeros(sum(sizes), np.float32)
    parts = np.split(message, np.cumsum(sizes)[:-1])
    for member, part, own in zip(members, parts, present):
        if own:
            np.multiply(member.grad.cpu().numpy().ravel(), share, out=part)
    for start in range(0, len(message), MAX_MESSAGE_ELEMENTS):
        comm.Allreduce(MPI.IN_PLACE, message[start : start + MAX_MESSAGE_ELEMENTS])
    for member, part, used in zip(members, parts, wanted):
        member.grad = part.reshape(member.shape) if used else None


# These checks raise on every rank, so that none is left waiting for the others.


def _require_same(description: Any, what: str, comm: MPI.Intracomm) -> None:
    digests = comm.allgather(zlib.crc32(repr(description).encode()))
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise ModelError(f"ranks 0 and {rank} differ in their {what}")


def _share(weight: float, comm: MPI.Intracomm) -> float:
    weights = comm.allgather(weight)
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights) or not any(weights):
        raise ArgumentError(f"the ranks' weights must be finite numbers, none negative and not all 0, got {weights}")
    return float(weight) / math.fsum(weights)
