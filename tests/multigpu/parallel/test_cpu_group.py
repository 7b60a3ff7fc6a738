"""The interface of the gloo group beside NCCL, with stand-ins for the hosts."""

import os
import socket
from unittest import mock

import pytest
import torch.distributed as dist

from ep_moe.parallel import cpu_group

NAMES = ["lo", "docker0", "eth10", "eth1", "ib0"]


def _chosen(device, names, hosts, backend, settings):
    addresses = [(name, bytes([dist.get_rank() % hosts])) for name in names]
    seen = []

    def new_groups(*args, **kwargs):
        seen.append(os.environ.get("GLOO_SOCKET_IFNAME"))
        return None, None

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(cpu_group, "_addresses", lambda: addresses),
        mock.patch.object(dist, "get_backend_config", lambda group: backend),
        mock.patch.object(dist, "new_subgroups_by_enumeration", new_groups),
    ):
        del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
        os.environ.update(settings)
        cpu_group._cpu_group.__wrapped__(((0, 1),), dist.group.WORLD)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == settings.get("GLOO_SOCKET_IFNAME")
    return seen


@pytest.mark.parametrize(
    ("names", "hosts", "backend", "settings", "expected"),
    [
        (NAMES, 1, "cuda:nccl", {}, "lo"),
        (NAMES, 2, "cuda:nccl", {}, "ib0"),
        (NAMES[:4], 2, "cuda:nccl", {}, "eth10"),
        (NAMES[:2], 2, "cuda:nccl", {}, "docker0"),
        (NAMES, 2, "cuda:nccl", {"NCCL_SOCKET_IFNAME": "en,eth"}, "eth10"),
        (NAMES, 2, "cuda:nccl", {"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        (NAMES, 2, "cuda:nccl", {"NCCL_SOCKET_IFNAME": "^lo,docker,eth"}, "ib0"),
        (NAMES, 2, "cuda:nccl", {"NCCL_SOCKET_IFNAME": "^=lo,docker0,eth1"}, "eth10"),
        (NAMES, 2, "cuda:nccl", {"GLOO_SOCKET_IFNAME": "eth1"}, "eth1"),
        (NAMES, 2, "cpu:gloo,cuda:nccl", {}, None),
    ],
)
def test_gloo_takes_the_interface_of_nccl(run_ranks, names, hosts, backend, settings, expected):
    settings = {"NCCL_SOCKET_IFNAME": ""} | settings  # whatever this machine's nccl.conf says
    assert run_ranks(2, _chosen, names, hosts, backend, settings) == [[expected]] * 2


def test_the_interface_may_be_in_nccl_conf(run_ranks, tmp_path):
    (tmp_path / "nccl.conf").write_text("# NCCL_SOCKET_IFNAME=ib\nNCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==eth1\n")
    settings = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    assert run_ranks(2, _chosen, NAMES, 2, "cuda:nccl", settings) == [["eth1"]] * 2


def test_this_host_has_a_loopback_address():
    assert ("lo", socket.inet_aton("127.0.0.1")) in [(name, raw[4:]) for name, raw in cpu_group._addresses()]
