"""Keeps the URLs that users register from reaching the operator's own network. No I/O.

`check_url` judges what can be told from the URL. A name can point anywhere, and elsewhere
tomorrow, so a sender also passes every answer of its resolver to `check_addresses`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from fanline.errors import UsageError
from fanline.settings import CommaSeparated, EnvironmentSettings

MAX_URL_BYTES = 2048
SETTING = "FANLINE_PUSH_ALLOW_HOSTS"

# Spelled out, because `is_global` lets through multicast and IPv6 forms of private addresses.
_SPECIAL_PURPOSE = tuple(
    map(
        ip_network,
        (
            *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
            *("172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24", "192.31.196.0/24"),
            *("192.52.193.0/24", "192.88.99.0/24", "192.168.0.0/16", "192.175.48.0/24"),
            *("198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
            *("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"),
        ),
    )
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_HOST_NAME = re.compile(r"([a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63}\.?")
# Resolvers read `127.1`, `0x7f.1` and `2130706433` as addresses.
_ENDS_IN_NUMBER = re.compile(r"(^|\.)([0-9]+|0x[0-9a-f]*)\.?$")
_NEVER_IN_URL = re.compile(r"[\s\\\x00-\x1f\x7f\ud800-\udfff]")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ForbiddenUrl(UsageError):
    """The message names the host at most: a path or a query can be a secret."""


class _GuardSettings(EnvironmentSettings):
    push_allow_hosts: CommaSeparated = ()


class Allowlist(NamedTuple):
    """The operator's exceptions. They may be private, and may use plain http."""

    hosts: frozenset[tuple[str, int | None]] = frozenset()
    networks: tuple[IPv4Network | IPv6Network, ...] = ()

    @classmethod
    def load(cls) -> Self:
        return cls.of(_GuardSettings.load().push_allow_hosts)

    @classmethod
    def of(cls, entries: Iterable[str]) -> Self:
        hosts, networks = set(), []
        for number, entry in enumerate(entries, 1):
            try:
                if "/" in entry:
                    networks.append(ip_network(entry, strict=False))
                else:
                    bare_ipv6 = ":" in entry and _as_address(entry)
                    hosts.add(_host_and_port(f"[{entry}]" if bare_ipv6 else entry))
            except ValueError:
                raise UsageError(
                    f"{SETTING}: entry {number} is no host, host:port or network. Write them like "
                    "ntfy.internal,127.0.0.1:9000,10.1.0.0/16."
                ) from None
        return cls(frozenset(hosts), tuple(networks))

    def has(self, host: str, port: int) -> bool:
        if (host, port) in self.hosts or (host, None) in self.hosts:
            return True
        address = _as_address(host)
        return address is not None and any(address in network for network in self.networks)


class Target(NamedTuple):
    origin: str
    """Such as `https://example.com:8443`, without a default port. It is safe to log."""
    path: str
    """With the query."""

    @property
    def url(self) -> str:
        return self.origin + self.path


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return not any(address in network for network in _SPECIAL_PURPOSE)


@lru_cache(1024)  # A push is checked twice, and a device gets many.
def check_url(url: str, allowlist: Allowlist) -> Target:
    """Returns the URL in one ASCII spelling, which every parser reads alike."""
    if len(url) > MAX_URL_BYTES:
        raise ForbiddenUrl(f"The URL is too long. Keep it to {MAX_URL_BYTES} bytes.")
    if _NEVER_IN_URL.search(url):
        raise ForbiddenUrl(
            "The URL has a space, backslash or control character. Percent-encode it."
        )
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in _DEFAULT_PORTS or not parts.netloc:
        raise ForbiddenUrl("The address is no web URL. Write it like https://example.com/path.")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    origin = _check_origin(parts.scheme, parts.netloc, allowlist)
    target = Target(origin, quote(path, safe="%/?:@!$&'()*+,;=[]"))
    if len(target.url) > MAX_URL_BYTES:
        raise ForbiddenUrl(f"The URL is too long. Keep it to {MAX_URL_BYTES} bytes, encoded.")
    return target


def check_addresses(
    host: str, port: int, addresses: Iterable[str], allowlist: Allowlist, *, secure: bool
) -> None:
    """Refuses `host` if even one of the addresses that it stands for is forbidden."""
    if allowlist.has(host, port):
        return
    for address in addresses:
        if allowlist.has(address, port):
            continue
        if not is_public(ip_address(address)):
            raise ForbiddenUrl(
                f"{host} is not on the public internet. To allow it, add it to {SETTING}."
            )
        if not secure:
            raise _needs_https(host)


@lru_cache(4096)
def _check_origin(scheme: str, authority: str, allowlist: Allowlist) -> str:
    if "@" in authority:
        raise ForbiddenUrl("The URL has a user name or a password. Leave them out.")
    try:
        host, given_port = _host_and_port(authority)
    except ValueError:
        raise ForbiddenUrl(
            "The URL's host or port is not valid. Write it like https://example.com:8443/path."
        ) from None
    port, secure = given_port or _DEFAULT_PORTS[scheme], scheme == "https"
    if _as_address(host):
        check_addresses(host, port, [host], allowlist, secure=secure)
    elif host.rstrip(".").rpartition(".")[2] == "localhost":
        check_addresses(host, port, ["127.0.0.1"], allowlist, secure=secure)
    # Whether a name lies in one of the allowed networks shows only when it is resolved.
    elif not (secure or allowlist.has(host, port) or allowlist.networks):
        raise _needs_https(host)
    shown = f"[{host}]" if ":" in host else host
    return f"{scheme}://{shown}" + ("" if port == _DEFAULT_PORTS[scheme] else f":{port}")


def _needs_https(host: str) -> ForbiddenUrl:
    return ForbiddenUrl(f"Use https for {host}. Plain http is only for the hosts in {SETTING}.")


def _host_and_port(authority: str) -> tuple[str, int | None]:
    parts = urlsplit(f"//{authority}")
    host = parts.hostname or ""
    if parts.port == 0 or "%" in host or "@" in authority or parts.netloc != authority:
        raise ValueError("port 0, a zone, or more than a host and port")
    if address := _as_address(host):
        return str(address), parts.port
    if not host.isascii():
        from yarl import URL  # Here, since every command loads this module.

        host = URL.build(host=host).raw_host or ""  # As the client that sends will spell it.
    if "[" in authority or not _HOST_NAME.fullmatch(host) or _ENDS_IN_NUMBER.search(host):
        raise ValueError("no host name")
    return host, parts.port


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
