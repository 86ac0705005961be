"""Device names, the NVIDIA driver probe, and device selection for training. PyTorch is imported only on demand."""

import ctypes
import os
from functools import cache
from typing import TYPE_CHECKING

from radioscape.errors import InputError

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda")
DEVICE_VARIABLE = "RADIOSCAPE_DEVICE"


def resolve_device_name(device: str | None, default: str) -> str:
    """Return `device`, or else RADIOSCAPE_DEVICE, or else `default`. Raise InputError for an unknown name."""
    name = device or os.environ.get(DEVICE_VARIABLE) or default
    if name.lower() not in DEVICES:
        raise InputError(f"{'device' if device else DEVICE_VARIABLE} must be one of {', '.join(DEVICES)}, got {name!r}")
    return name.lower()


@cache
def get_driver_error() -> str | None:
    """Return why the NVIDIA driver offers no GPU, or None. This avoids the seconds that importing PyTorch takes."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the NVIDIA driver (libcuda.so.1) is not installed"
    if status := driver.cuInit(0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"the NVIDIA driver reports {name.value.decode() if name.value else status}"
    return None


def select_training_device(device: str | None, default: str) -> "torch.device":
    """Return the PyTorch device to train on.

    Parameters
    ----------
    device
        "cpu", "cuda", or "auto" for any accelerator that PyTorch can use. None is RADIOSCAPE_DEVICE.
    default
        The name to use if neither `device` nor RADIOSCAPE_DEVICE is set.

    Raises
    ------
    InputError
        If the name is unknown, or is "cuda" and no GPU is usable. The message gives the reason.
    """
    name = resolve_device_name(device, default)
    import torch

    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        reason = get_driver_error() or f"PyTorch {torch.__version__} has no CUDA build that this driver supports"
        raise InputError(f"device cuda is not usable: {reason}")
    return torch.device(name)


def describe_device(device: "torch.device") -> str:
    """Return the device's type, followed for CUDA by the GPU's name in parentheses."""
    import torch

    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
