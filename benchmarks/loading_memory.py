"""Prints each rank's peak anonymous host memory while the Engine loads a model.

torchrun --standalone --nproc-per-node 2 benchmarks/loading_memory.py MODEL
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import torch
import torch.distributed as dist

from ep_moe import Engine
from ep_moe.parallel import init_distributed


def anonymous_gib() -> float:
    """Mapped files do not count: the system drops their pages when it needs the memory."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def measure_loading(device: torch.device, name: str) -> tuple[float, float]:
    """GiB before, and at the peak. Linux keeps no peak of this figure, so it is read every millisecond."""
    before, loaded = anonymous_gib(), Event()

    def watch() -> float:
        peak = before
        while not loaded.wait(0.001):
            peak = max(peak, anonymous_gib())
        return peak

    with ThreadPoolExecutor() as threads:
        peak = threads.submit(watch)
        try:
            engine = Engine.from_pretrained(name, device=device, cache_tokens=1024)
        finally:
            loaded.set()
        most = max(peak.result(), anonymous_gib())
    del engine
    return before, most


if __name__ == "__main__":
    before, peak = measure_loading(init_distributed(), sys.argv[1])
    print(
        f"rank {dist.get_rank()} of {dist.get_world_size()}: {before:.2f} GiB before, {peak:.2f} GiB at the peak\n",
        end="",
    )
    dist.destroy_process_group()
