"""Tells the addresses that only this machine can reach."""

import ipaddress
from functools import lru_cache


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").lower() == "localhost"


@lru_cache(maxsize=16)
def names_loopback(host_header: str) -> bool:
    """A page can point its own domain at 127.0.0.1, but then that domain is in `Host`."""
    name, colon, port = host_header.rpartition(":")
    return is_loopback((name if colon and port.isdigit() else host_header).strip("[]"))
