"""Which GPU a rank takes under each launcher. One card cannot show it, so the GPUs are stand-ins."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ep_moe.integrations.deepspeed.zero import _start_deepspeed
from ep_moe.parallel import init_distributed
from ep_moe.parallel.collectives import all_gather_object
from tests.cli.commands import ROOT, finish, start
from tests.multigpu.stand_in_gpus import StandInGpus
from tests.processes import as_one, run_processes


def _start_rank(sees="abcd", *, host="one", local_rank=None, set_device=None, ask=None, own_group=False, then=None):
    """Prints where the rank's work lands. `sees` has a letter for each visible card."""
    for name in ("LOCAL_RANK", "NCCL_SOCKET_IFNAME", *(["LOCAL_WORLD_SIZE"] if local_rank is None else [])):
        os.environ.pop(name, None)
    if local_rank is not None:
        os.environ["LOCAL_RANK"] = str(local_rank)
    socket.gethostname = lambda: host
    gpus = StandInGpus(sees)
    if set_device is not None:
        torch.cuda.set_device(set_device)
    if own_group:
        dist.init_process_group("nccl")
    else:
        assert init_distributed(ask) == gpus.bound == torch.device("cuda", gpus.current())
    with ThreadPoolExecutor() as thread:
        thread.submit(all_gather_object, None, dist.group.WORLD).result()
        extra = then and thread.submit(then).result()
    (index,) = gpus.collectives
    shares, loopback = "NCCL_HOSTID" in os.environ, "NCCL_SOCKET_IFNAME" in os.environ
    print(json.dumps({"card": sees[index], "shares": shares, "loopback": loopback, "then": extra}))


def _reports(ranks):
    result = as_one(run_processes([partial(_start_rank, **rank) for rank in ranks]))
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


LAYOUTS = {
    "torchrun": ([{"local_rank": 0}, {"local_rank": 1}], "ab"),
    "one visible card each": ([{"sees": "c", "local_rank": 0}, {"sees": "d", "local_rank": 1}], "cd"),
    "no LOCAL_RANK": ([{}, {"host": "two", "sees": "ef"}, {}], "aeb"),
    "set_device": ([{"local_rank": 0, "set_device": 2}, {"local_rank": 1, "set_device": 0}], "ca"),
    "by number": ([{"local_rank": 0, "ask": "cuda:3"}, {"local_rank": 1, "ask": "cuda:0"}], "da"),
    "a group of the program's": ([{"own_group": True, "set_device": 3}, {"own_group": True, "set_device": 0}], "da"),
    "and no choice": ([{"own_group": True, "local_rank": 0}, {"own_group": True, "local_rank": 1}], "ab"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_keeps_its_own_card_in_every_thread(layout):
    ranks, cards = LAYOUTS[layout]
    assert _reports(ranks) == [{"card": card, "shares": False, "loopback": False, "then": None} for card in cards]


def test_ranks_share_a_card_if_they_see_the_same_one_under_any_number():
    reports = _reports([{"sees": "ab", "local_rank": 0}, {"sees": "ba", "local_rank": 1}])
    assert reports == [{"card": "a", "shares": True, "loopback": True, "then": None}] * 2


def test_ranks_that_share_a_card_stay_off_loopback_if_there_is_another_host():
    reports = _reports([{"sees": "a"}, {"sees": "a"}, {"sees": "b", "host": "two"}])
    assert [(report["shares"], report["loopback"]) for report in reports] == [(True, False)] * 2 + [(False, False)]


def _gather_on_real_cards(own_group):
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
    if own_group:
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]
        torch.cuda.set_device(0)
        assert torch._C._cuda_hasPrimaryContext(0)  # which is how a choice of card 0 is told from none
        dist.init_process_group("nccl")
    else:
        init_distributed()
    with ThreadPoolExecutor() as thread:
        assert thread.submit(all_gather_object, dist.get_rank(), dist.group.WORLD).result() == [0, 1]
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("own_group", [False, True])
def test_nccl_starts_without_torchruns_local_ranks(own_group):
    result = as_one(run_processes([partial(_gather_on_real_cards, own_group)] * 2))
    assert result.returncode == 0, result.stderr


def _card_that_deepspeed_gets():
    sys.modules["deepspeed"] = SimpleNamespace(
        get_accelerator=lambda: SimpleNamespace(device_name=lambda: "cuda"),
        init_distributed=lambda *args, **options: None,
        comm=SimpleNamespace(comm=SimpleNamespace(cdb=SimpleNamespace())),
    )
    _start_deepspeed()
    return int(os.environ["LOCAL_RANK"])


def test_deepspeed_gets_the_ranks_own_card():
    ranks = [{"own_group": True, "set_device": card, "then": _card_that_deepspeed_gets} for card in (2, 3)]
    assert [report["then"] for report in _reports(ranks)] == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "mps"}, "device is 'mps'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"timeout": 0}, "positive"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        init_distributed(**options)


def test_the_deepspeed_script_keeps_to_the_visible_cards(tmp_path):
    # The ranks say what they see, and stop before the program starts.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if 'LOCAL_RANK' in os.environ:\n"
        "    os.write(1, '{LOCAL_RANK} sees {CUDA_VISIBLE_DEVICES}\\n'.format_map(os.environ).encode())\n"
        "    os._exit(0)\n"
    )
    command = [ROOT / "launch/deepspeed.sh", 2, "model", "data"]
    result = finish(start(command, CUDA_VISIBLE_DEVICES="4,5", PYTHONPATH=str(tmp_path)))
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 sees 4,5", "1 sees 4,5"]
