"""Stand-ins for a host's GPUs, in torch's own functions. Groups that ask for NCCL run on gloo."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist


class StandInGpus:
    """This process then sees the cards with these UUIDs. As in CUDA, each thread starts on the first."""

    def __init__(self, uuids):
        self.bound = None  # the device that the process group was started on
        self.collectives = []  # the current device in each object collective
        self._thread, self._used = threading.local(), set()
        self._init_process_group, self._all_gather_object = dist.init_process_group, dist.all_gather_object
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: len(uuids)
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=uuids[_number(index)])
        torch.cuda.current_device, torch.cuda.set_device, torch.cuda.device = self.current, self._set, self._on
        torch._C._cuda_hasPrimaryContext = self._used.__contains__
        dist.init_process_group, dist.all_gather_object = self._start, self._gather
        dist.get_backend = lambda group=None: "nccl"

    def current(self):
        return getattr(self._thread, "index", 0)

    def _set(self, device):
        self._thread.index = _number(device)
        self._used.add(self.current())

    @contextmanager
    def _on(self, device):
        before, self._thread.index = self.current(), _number(device)
        yield
        self._thread.index = before

    def _start(self, backend, *, device_id=None, **options):
        self.bound = device_id
        self._init_process_group("gloo", **options)

    def _gather(self, *args):
        self.collectives.append(self.current())
        self._all_gather_object(*args)


def _number(device):
    return device if isinstance(device, int) else torch.device(device).index
