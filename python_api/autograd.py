"""Gradients as values, under PyTorch's name."""

from .tensors.gradients import grad

__all__ = ["grad"]
