"""Which network NCCL is told to use, and which it really chose. No torch."""

import os
import re
from pathlib import Path

# "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA", or "via NET/IBext_v8/0(1)/GDRDMA/Shared".
CHANNEL = re.compile(r" via (NET|P2P|SHM)(?:/(\S+))?")
RDMA = ("IB", "GDRDMA", "EFA")
SETTINGS = {
    "auto": {},
    "tcp": {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"},
    "rdma": {"NCCL_IB_DISABLE": "0"},
}
ON_SOCKETS = (
    "network=rdma was asked for, but the nodes talk over TCP sockets. "
    "`raysft doctor` lists each node's RDMA devices."
)
RDMA_UNSEEN = "network=rdma was asked for, and NCCL's log does not show that it was used."


def log_choices(log: Path) -> None:
    """Call before the process group starts. A user's own NCCL_DEBUG_FILE or level of INFO stays."""
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,P2P,SHM")
        os.environ.setdefault("NCCL_DEBUG_FILE", str(log))


def chosen_transports(after: int) -> list[str]:
    """In the log past that many characters. Empty if it cannot be read."""
    return transports_in(_log()[after:])


def log_length() -> int:
    return len(_log())


def _log() -> str:
    name = os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid()))
    log = Path(name.replace("%h", os.uname().nodename.split(".")[0]))
    return log.read_text(errors="replace") if log.is_file() else ""


def transports_in(log: str) -> list[str]:
    return sorted({_transport(kind, detail) for kind, detail in CHANNEL.findall(log)})


def _transport(kind: str, detail: str) -> str:
    if kind != "NET":
        return kind
    if "GDRDMA" in detail:
        return "GDRDMA"
    plugin = detail.split("/")[0]
    if plugin.startswith("IB"):
        return "IB"
    return "EFA" if plugin in ("AWS", "Libfabric", "OFI") else plugin


def lack_of_rdma(transports: list[str]) -> str | None:
    """For a group that spans nodes and asked for RDMA."""
    if "Socket" in transports or "gloo" in transports:
        return ON_SOCKETS
    if not set(transports) & set(RDMA):
        return RDMA_UNSEEN
    return None
