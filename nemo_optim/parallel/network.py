"""This machine's own interface, for ranks that should listen on no other."""

import socket


def loopback() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
