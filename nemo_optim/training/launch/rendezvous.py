"""Lets ranks agree on things through the store, before they have a process group that could hang."""

import os
from collections.abc import Iterable, Mapping

import torch.distributed as dist

from nemo_optim.parallel.network import loopback
from nemo_optim.training.launch import addresses, slurm
from nemo_optim.training.launch.world import World


def exchange(
    store: dist.Store, world: World, topic: str, own: Mapping[str, str], keys: Iterable[str] = ()
) -> dict[str, str]:
    """Publish this rank's values, wait for all ranks, and return those of `keys` that any rank published.

    The first value under a key stands, so all ranks get the same answer. Each rank makes a fixed number of
    requests, however many ranks there are.
    """
    for key, value in own.items():
        store.compare_set(f"{topic}/values/{key}", "", value)
    if store.add(f"{topic}/arrived", 1) == world.size:
        store.set(f"{topic}/complete", "1")
    store.wait([f"{topic}/complete"])
    paths = {key: f"{topic}/values/{key}" for key in keys}
    return {key: store.get(path).decode() for key, path in paths.items() if store.check([path])}


def choose_interface(world: World, store: dist.Store) -> None:
    """Tell gloo and NCCL where to listen. Under `torchrun` or `srun`, a user's own choice is kept."""
    if world.size > world.local_size:
        # NCCL finds an interface by itself. gloo, which also carries a GPU run's checkpoints, listens
        # wherever the host name resolves to, and that is often loopback.
        if interface := _interface_to_other_nodes(world, store):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        return
    ours = world.size == 1 or world.store_file is not None  # Even a lone rank opens listening sockets.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if ours or name not in os.environ:
            os.environ[name] = loopback()


def _interface_to_other_nodes(world: World, store: dist.Store) -> str | None:
    """Find the interface through which this rank has reached the store. All ranks must call this.

    The first node may have reached it over loopback, and then takes its route to another node.
    """
    first_node = slurm.first_node_address(world.step) if world.step else os.environ["MASTER_ADDR"]
    address = addresses.source_address(first_node)
    own = {"address": address} if address and not addresses.is_loopback(address) else {}
    published = exchange(store, world, "interface", own, ["address"])
    if published and not own:
        address = addresses.source_address(published["address"])
    return addresses.interface_of(address) if address else None
