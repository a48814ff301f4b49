"""How much memory there is, and how much the work may use."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from pathalg.arguments import real

if TYPE_CHECKING:
    import torch

DEFAULT_BUDGET = 4.0  # gigabytes, beside the weights


def budget(gigabytes: object) -> int:
    return int(real("the memory budget", gigabytes, 0, 1e6, repair="give a number of gigabytes, such as 4") * 1e9)


def physical_memory() -> int:
    """In bytes: the machine's, or its container's if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return total


def device_memory(device: "torch.device", free: bool = False) -> int:
    """In bytes: all of an accelerator's own memory, or what is `free` of it. Other devices use the machine's."""
    import torch

    if device.type not in ("cuda", "xpu"):
        return physical_memory()
    unused, total = getattr(torch, device.type).mem_get_info(device)
    return int(unused if free else total)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e9:.2g} GB"


def fits(size: int, device: "torch.device") -> bool:
    """Whether weights of so many bytes can be held on a device, with room left to work."""
    return size < 0.6 * device_memory(device, free=True)
