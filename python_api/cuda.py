"""What PyTorch scripts ask before they choose a device."""

from .engine.devices import Device, current_device


def device_count() -> int:
    """The GPUs that can be used: none without CuPy or a driver."""
    from .engine.cuda import runtime

    return runtime.device_count()


def is_available() -> bool:
    return device_count() > 0


def synchronize(device: Device | str | None = None) -> None:
    """Wait for the work on the current stream of a GPU: by default the current device, or else the first."""
    from .engine.cuda import runtime

    with (gpu := runtime.gpu_named(f"cuda:{Device(str(device or current_device())).index}")).active():
        gpu.stream.synchronize()
