"""Puts gloo on the network interface that NCCL uses.

Left alone, gloo takes the address of the host's name, which many systems map to loopback.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SYSTEM_NCCL_FILE = Path("/etc/nccl.conf")
_IP_VERSIONS = {"AF_INET": 4, "AF_INET6": 6}
# What NCCL tries, in order, after InfiniBand and the subnet of NCCL_COMM_ID.
_FALLBACKS = ("^docker,lo,virbr", "docker", "lo", "virbr")


@dataclass(frozen=True)
class Address:
    """One address of a running interface, with its subnet."""

    name: str
    ip: ipaddress.IPv4Interface | ipaddress.IPv6Interface


def pick_interface(addresses: Sequence[Address], settings: Mapping[str, str], spans_machines: bool) -> str | None:
    """The interface that NCCL would pick under these NCCL_* settings, or `None` if none serves.

    Unlike NCCL, it gives loopback to several machines only if NCCL_SOCKET_IFNAME names it.
    """
    pattern = _given_pattern(settings)
    version = _IP_VERSIONS.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    allows_loopback = not spans_machines or (pattern is not None and not pattern.startswith("^"))
    usable = [
        address
        for address in sorted(addresses, key=lambda address: address.ip.version)  # as the system lists them
        if version in (None, address.ip.version)
        and (not address.ip.ip.is_loopback or address.ip.version == 4)
        and (allows_loopback or not (address.ip.ip.is_loopback or address.name == "lo"))
    ]
    if pattern is not None:
        found = _matching(usable, pattern)
    else:
        found = _matching(usable, "ib") + _in_subnet_of(usable, settings.get("NCCL_COMM_ID", ""))
        for fallback in _FALLBACKS:
            found += _matching(usable, fallback)
    return found[0].name if found else None


@contextmanager
def on_nccl_interface(spans_machines: bool) -> Iterator[None]:
    """gloo groups that are made in this block use NCCL's interface, unless GLOO_SOCKET_IFNAME names another."""
    before = os.environ.get("GLOO_SOCKET_IFNAME")
    name = None if before else _interface_for_gloo(spans_machines)
    if name is None:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = name
    try:
        yield
    finally:
        if before is None:
            del os.environ["GLOO_SOCKET_IFNAME"]
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = before


def _interface_for_gloo(spans_machines: bool) -> str | None:
    if not spans_machines and _given_pattern(os.environ) is None:
        return None
    addresses = _running_addresses()
    settings = _nccl_settings()
    name = pick_interface(addresses, settings, spans_machines)
    # On one machine gloo's own choice always works, and CPU ranks may have inherited the variable by chance.
    if name is None and spans_machines and (pattern := _given_pattern(settings)):
        names = ", ".join(dict.fromkeys(address.name for address in addresses))
        raise ValueError(
            f"NCCL_SOCKET_IFNAME={pattern} leaves {socket.gethostname()} no network interface for the other machines. "
            f"It has {names}. Name one that they can reach, or unset the variable."
        )
    return name


def _given_pattern(settings: Mapping[str, str]) -> str | None:
    pattern = settings.get("NCCL_SOCKET_IFNAME", "")
    return pattern if len(pattern) > 1 else None  # NCCL ignores a single character


def _matching(addresses: Sequence[Address], pattern: str) -> list[Address]:
    """A pattern lists prefixes. A leading ^ excludes them, and a leading = makes them whole names."""
    excludes = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    is_exact = pattern.startswith("=")
    entries = [entry.partition(":")[0] for entry in pattern.removeprefix("=").split(",")]
    names = tuple(filter(None, entries))

    def is_listed(name: str) -> bool:
        return not names or (name in names if is_exact else name.startswith(names))

    return [address for address in addresses if is_listed(address.name) != excludes]


def _in_subnet_of(addresses: Sequence[Address], host_and_port: str) -> list[Address]:
    try:
        peer = ipaddress.ip_address(host_and_port.rpartition(":")[0].strip("[]"))
    except ValueError:  # not set, or a name, which only a resolver could place
        return []
    return [address for address in addresses if peer in address.ip.network]


def _running_addresses() -> list[Address]:
    stopped = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    addresses = []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and name.partition(":")[0] not in stopped:
                host = entry.address.partition("%")[0]
                prefix = f"/{int(ipaddress.ip_address(entry.netmask)).bit_count()}" if entry.netmask else ""
                addresses.append(Address(name, ipaddress.ip_interface(host + prefix)))
    return addresses


def _nccl_settings() -> dict[str, str]:
    """The environment beats the user's file, which beats the system's."""
    settings = {}
    for path in (SYSTEM_NCCL_FILE, Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                key, _, value = line.partition("=")
                settings[key] = value
    return settings | dict(os.environ)
