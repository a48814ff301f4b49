"""Running under torchrun: every rank computes, and rank 0 alone prints and writes."""

import os
import sys
from datetime import timedelta

from pathalg.errors import PathalgError
from pathalg.files import reason

PATIENCE = timedelta(hours=12)  # for the slowest rank; one that dies is noticed at once


def launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def leads() -> bool:
    return not launched() or os.environ["RANK"] == "0"


def own_device(device: str) -> str:
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if launched() and device == "cuda" else device


def join() -> bool:
    """Whether there are ranks to share the rows with. Only small results travel, so gloo serves any device."""
    if launched():
        import torch.distributed as dist

        try:
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=PATIENCE)
        except (RuntimeError, ValueError) as error:
            raise PathalgError(f"cannot join the other ranks ({reason(error)}): check torchrun's settings") from None
    return launched()


def leave() -> None:
    dist = sys.modules.get("torch.distributed")
    if launched() and dist is not None and dist.is_initialized():
        dist.destroy_process_group()
