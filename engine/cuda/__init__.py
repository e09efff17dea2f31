"""The back end for NVIDIA GPUs. Nothing here is imported until a GPU is asked for."""
