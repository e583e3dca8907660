"""Looks up host names, routes and this machine's network interfaces. Imports no torch."""

import ipaddress
import socket


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> str | None:
    """Look up a host's address, and prefer IPv4. Returns None for an unknown host."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def source_address(host: str) -> str | None:
    """Find the address of this machine from which it reaches a host. Returns None if there is no route."""
    if (address := resolve(host)) is None:
        return None
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only looks up the route. Nothing is sent, so any port will do.
        return None if probe.connect_ex((address, 1)) else str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    """Find the interface on which gloo would listen at this address.

    gloo takes an interface's first address, so a second one cannot be chosen by the interface's name.
    """
    import psutil

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for name, entries in psutil.net_if_addrs().items():
        if next((entry.address for entry in entries if entry.family == family), None) == address:
            return str(name)
    return None
