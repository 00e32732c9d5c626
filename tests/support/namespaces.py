"""A network namespace of a command's own, so that a call that shouldn't be made reaches nothing."""

import ipaddress
import re
import shutil
import subprocess

import pytest

ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def require_isolation(*tools):
    missing = not all(map(shutil.which, ["unshare", "ip", *tools]))
    if missing or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip(
            f"needs {', '.join(['iproute2', *tools])} and the right to make a network namespace"
        )


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def traced(trace_file):
    """strace stops a thread at every call until its first traced one. All begin with set_robust_list."""
    calls = "trace=connect,sendto,set_robust_list"
    return ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", trace_file]


def outside_calls(trace):
    """In strace's output. A question to a name server counts, wherever that is."""
    calls = re.findall(r'port=htons\((\d+)\)[^}]*?"([\d.:a-f]+)"', trace)
    assert len(calls) > 10
    return {(host, port) for port, host in calls if port == "53" or not is_loopback(host)}
