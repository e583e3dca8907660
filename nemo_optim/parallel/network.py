"""Finds the loopback interface, for ranks that should not listen on the network."""

import socket


def loopback() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
