"""The expected choices are those of ncclFindInterfaces in NCCL's src/misc/socket.cc."""

import os
import socket
from ipaddress import ip_interface
from types import SimpleNamespace

import psutil
import pytest

from colo_plugin.comm import interface
from colo_plugin.comm.interface import Address, on_nccl_interface, pick_interface

ADDRESSES = {
    "lo": ["127.0.0.1/8", "::1/128"],
    "virbr0": ["192.168.122.1/24"],
    "docker0": ["172.17.0.1/16"],
    "veth1": ["fe80::1/64"],
    "eth10": ["192.0.2.5/24"],
    "eth1": ["198.51.100.5/24", "2001:db8::5/64"],
    "ib0": ["203.0.113.5/24"],
}


def addresses_of(names):
    return [Address(name, ip_interface(ip)) for name in names.split() for ip in ADDRESSES[name]]


@pytest.mark.parametrize(
    ("names", "on_one_machine", "on_several"),
    [
        ("lo docker0 eth1 ib0", "ib0", "ib0"),
        ("lo virbr0 docker0 eth10 eth1", "eth10", "eth10"),
        ("lo veth1 eth1", "eth1", "eth1"),
        ("lo virbr0 docker0", "docker0", "docker0"),
        ("lo virbr0", "lo", "virbr0"),
        ("lo", "lo", None),
    ],
)
def test_the_default_order_is_nccls_but_for_loopback_between_machines(names, on_one_machine, on_several):
    assert pick_interface(addresses_of(names), {}, spans_machines=False) == on_one_machine
    assert pick_interface(addresses_of(names), {}, spans_machines=True) == on_several


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "ib,eth"}, "eth10"),  # the system's order counts, not the list's
        ({"NCCL_SOCKET_IFNAME": "bond,,ib0:1"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker,eth"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=docker0,eth1,eth"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "e"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "bond0"}, None),
        ({"NCCL_SOCKET_FAMILY": "AF_INET6"}, "eth1"),
        ({"NCCL_SOCKET_FAMILY": "AF_INET6", "NCCL_SOCKET_IFNAME": "lo"}, None),
    ],
)
def test_nccls_variables_choose(settings, expected):
    assert pick_interface(addresses_of("lo docker0 eth10 eth1 ib0"), settings, spans_machines=True) == expected


@pytest.mark.parametrize(
    ("comm_id", "expected"), [("198.51.100.9:1234", "eth1"), ("[2001:db8::9]:1234", "eth1"), ("head:1234", "eth10")]
)
def test_the_subnet_of_the_comm_id_comes_before_other_interfaces(comm_id, expected):
    assert pick_interface(addresses_of("lo eth10 eth1"), {"NCCL_COMM_ID": comm_id}, spans_machines=True) == expected


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """It has loopback, two Ethernet ports, and an InfiniBand port that is down."""

    def entries(name):
        yield SimpleNamespace(family=psutil.AF_LINK, address="00:00:00:00:00:01", netmask=None)
        for ip in map(ip_interface, ADDRESSES[name]):
            family, scope = (socket.AF_INET, "") if ip.version == 4 else (socket.AF_INET6, f"%{name}")
            yield SimpleNamespace(family=family, address=f"{ip.ip}{scope}", netmask=str(ip.netmask))

    names = ["lo", "eth10", "eth1", "ib0"]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: list(entries(name)) for name in names})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "ib0") for name in names})
    monkeypatch.setattr(interface, "SYSTEM_NCCL_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    return tmp_path


def chosen(spans_machines):
    before = dict(os.environ)
    with on_nccl_interface(spans_machines):
        name = os.environ.get("GLOO_SOCKET_IFNAME")
    assert os.environ == before
    return name


@pytest.mark.parametrize(
    ("variables", "spans_machines", "expected"),
    [
        ({}, False, None),
        ({}, True, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, False, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "bond0"}, False, None),
        ({"NCCL_SOCKET_IFNAME": "=eth1", "GLOO_SOCKET_IFNAME": "mine"}, True, "mine"),
        ({"GLOO_SOCKET_IFNAME": ""}, True, "eth10"),
    ],
)
def test_gloo_is_told_only_inside_the_block_and_only_where_needed(machine, variables, spans_machines, expected):
    os.environ.update(variables)
    assert chosen(spans_machines) == expected


def test_an_error_in_the_block_leaves_no_variable(machine):
    with pytest.raises(ZeroDivisionError), on_nccl_interface(True):
        raise ZeroDivisionError
    assert "GLOO_SOCKET_IFNAME" not in os.environ


def test_the_environment_beats_the_users_nccl_file_which_beats_the_systems(machine):
    (machine / "nccl.conf").write_text("# the cluster's\nNCCL_SOCKET_IFNAME==eth1\n")
    assert chosen(True) == "eth1"
    (machine / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=lo\n")
    assert chosen(True) == "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "eth10"
    assert chosen(True) == "eth10"


def test_a_pattern_that_matches_nothing_is_refused_with_the_machines_interfaces(machine):
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
    with pytest.raises(ValueError, match=r"NCCL_SOCKET_IFNAME=ib0 .* It has lo, eth10, eth1\. Name one"):
        chosen(True)
