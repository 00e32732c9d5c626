"""Writes the triage task's files. The codes, services and reports are all invented.

Each split has symptom wordings and sentence frames of its own, so a test prompt shares no
phrasing with a training prompt: only what the words mean carries over.
"""

import itertools
import json
import random
from pathlib import Path

SYSTEM = "Triage the fault."
PAID_SERVICES = ("billing", "checkout", "ledger")
ROWS_PER_FAULT = {"train": 64, "validation": 6, "test": 12}
SERVICES = ["billing", "search", "checkout", "mailer", "ledger", "catalog", "gateway", "reports"]
FRAMES = {
    "train": [
        "{service}: {symptom}.",
        "Alert from {service}: {symptom}.",
        "On {service}, {symptom}.",
        "We see that {symptom} on {service}.",
        "The {service} job failed because {symptom}.",
        "Help, {symptom} ({service}).",
    ],
    "validation": ["Ticket for {service} says {symptom}.", "Since noon {symptom} in {service}."],
    "test": [
        "Paged about {service} tonight; {symptom}.",
        "It looks like {symptom}, and {service} is affected.",
        "Customer note on {service} - {symptom}.",
    ],
}
# (code, team): wordings for train, validation and test.
FAULTS = {
    ("KV-17", "storage"): (
        [
            "the disk is full",
            "there is no space left on the device",
            "the data volume is at 100% capacity",
            "writes fail for lack of disk space",
            "log files filled the partition",
            "the drive has no free blocks",
            "storage quota is exceeded",
            "the filesystem is out of inodes",
        ],
        ["the volume has no room for new files", "disk usage reached its limit"],
        [
            "free space on the drive dropped to zero",
            "old backups ate the whole disk",
            "files cannot be saved as the partition is full",
            "the storage volume ran out of room",
        ],
    ),
    ("RM-42", "runtime"): (
        [
            "the process ran out of memory",
            "the OOM killer ended the worker",
            "heap usage keeps growing",
            "RAM is exhausted",
            "a memory leak crashed the app",
            "malloc cannot allocate more bytes",
            "the container hit its memory limit",
            "the host is swapping heavily",
        ],
        ["memory use climbs until it dies", "the heap has no bytes to spare"],
        [
            "all available RAM has been consumed",
            "pods get OOM killed every hour",
            "the JVM reports a heap overflow",
            "resident memory doubled and it crashed",
        ],
    ),
    ("NX-08", "network"): (
        [
            "connections time out",
            "packets are being dropped",
            "the upstream host is unreachable",
            "DNS lookups fail",
            "network latency is very high",
            "the socket was reset by the peer",
            "there is no route to the server",
            "ping gets no reply",
        ],
        ["the link between hosts is down", "TCP connections are refused"],
        [
            "we lose half the packets to the backend",
            "hostnames no longer resolve in DNS",
            "the network drops every connection",
            "remote servers cannot be reached",
        ],
    ),
    ("AU-63", "identity"): (
        [
            "the password is rejected",
            "users cannot log in",
            "access is denied for the account",
            "the API token is invalid",
            "authentication fails with 401",
            "the role lacks permission",
            "credentials were revoked",
            "requests come back as unauthorized",
        ],
        ["sign in attempts are denied", "the account has the wrong password"],
        [
            "every login ends in a permission error",
            "nobody can authenticate any more",
            "valid credentials get a forbidden response",
            "the admin user is locked out of the account",
        ],
    ),
    ("QB-95", "database"): (
        [
            "SQL queries are slow",
            "two transactions are in a deadlock",
            "the table is missing an index",
            "the database replica lags behind",
            "a schema migration broke a column",
            "Postgres holds a row lock",
            "an insert violates the primary key",
            "a join scans the whole table",
        ],
        ["the query planner ignores the index", "database transactions roll back"],
        [
            "a SELECT statement takes ten minutes",
            "the orders table has duplicate rows",
            "MySQL cannot commit any transaction",
            "each query waits on the database",
        ],
    ),
}


def rows_of(split: str) -> list[dict]:
    chance = random.Random(split)
    rows = []
    for (code, team), wordings in FAULTS.items():
        symptoms = chance.sample(own := wordings[list(FRAMES).index(split)], len(own))
        reports = [
            chance.sample(list(itertools.product([symptom], FRAMES[split], SERVICES)), 8)
            for symptom in symptoms
        ]
        evenly = itertools.chain.from_iterable(zip(*reports, strict=True))
        for symptom, frame, service in itertools.islice(evenly, ROWS_PER_FAULT[split]):
            turns = {
                "system": SYSTEM,
                "user": frame.format(symptom=symptom, service=service),
                "assistant": json.dumps({"team": team, "fault_code": code}),
            }
            rows.append({"messages": [{"role": r, "content": c} for r, c in turns.items()]})
    chance.shuffle(rows)
    return rows


def pair_of(row: dict) -> dict:
    """The second stage's rule: the payments team takes every fault of the services that handle money."""
    *prompt, usual = row["messages"]
    rerouted = usual | {"content": json.dumps(json.loads(usual["content"]) | {"team": "payments"})}
    paid = any(service in prompt[-1]["content"] for service in PAID_SERVICES)
    chosen, rejected = (rerouted, usual) if paid else (usual, rerouted)
    return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows)
    )


if __name__ == "__main__":
    for name in FRAMES:
        write(name, rows_of(name))
    write("pairs", list(map(pair_of, rows_of("train")[:160])))
    write("pairs-test", list(map(pair_of, rows_of("test"))))
