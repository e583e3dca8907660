"""The interface on which gloo listens. Other machines' addresses are only names in a table of routes."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from nemo_optim.parallel.network import loopback
from nemo_optim.training.launch import addresses, rendezvous
from nemo_optim.training.launch.world import World

INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK = loopback()
FIRST, SECOND = "203.0.113.1", "203.0.113.2"


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        for name in INTERFACES:
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("world", "given", "expected"),
    [
        (World(), "eth7", [LOOPBACK, LOOPBACK]),
        (World(0, 2, 0, 2, Path("store")), "eth7", [LOOPBACK, LOOPBACK]),
        (World(0, 2, 0, 2), None, [LOOPBACK, LOOPBACK]),
        (World(0, 2, 0, 2), "eth7", ["eth7", "eth7"]),
        (World(0, 4, 0, 2), "eth7", ["eth7", "eth7"]),
        (World(0, 4, 0, 2), None, [LOOPBACK, None]),  # The route to MASTER_ADDR is loopback here.
    ],
)
def test_the_users_interface_stands_under_their_launcher(world, given, expected):
    os.environ.update(dict.fromkeys(INTERFACES, given) if given else {})
    store = dist.HashStore()
    store.add("interface/arrived", world.size - 1)  # the other ranks
    rendezvous.choose_interface(world, store)
    assert [os.environ.get(name) for name in INTERFACES] == expected


def interfaces(**names):
    return {
        name: [SimpleNamespace(family=socket.AF_INET, address=address) for address in found]
        for name, found in names.items()
    }


@pytest.mark.parametrize("own_name", [FIRST, "127.0.0.1"], ids=["its address", "loopback"])
def test_each_node_takes_its_route_to_the_others_whatever_the_first_calls_itself(monkeypatch, own_name):
    nodes = [
        ({"first": own_name, SECOND: FIRST}, interfaces(lo=["127.0.0.1"], eth0=["192.0.2.1"], ib0=[FIRST])),
        ({"first": SECOND}, interfaces(lo=["127.0.0.1"], docker0=["192.0.2.9"], ens5=[SECOND])),
    ]
    store, this = dist.HashStore(), threading.local()
    store.set_timeout(timedelta(seconds=60))
    os.environ["MASTER_ADDR"] = "first"
    monkeypatch.setattr(addresses, "source_address", lambda host: this.routes[host])
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: this.interfaces)

    def choose(rank):
        this.routes, this.interfaces = nodes[rank]
        return rendezvous._interface_to_other_nodes(World(rank, 2, 0, 1), store)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(choose, range(2))) == ["ib0", "ens5"]


def test_an_interface_on_which_gloo_would_take_another_address_is_not_chosen(monkeypatch):
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces(lo=["127.0.0.1", FIRST]))
    assert addresses.interface_of(FIRST) is None
