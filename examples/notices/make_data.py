"""Writes notices.jsonl into the current folder: invented incidents, and a status notice for each."""

import itertools
import json
import random
from pathlib import Path

SERVICES = ["billing", "search", "checkout", "email", "uploads", "reports", "chat", "backups"]
REGIONS = ["Europe", "Asia", "Brazil", "Canada", "Australia"]
PROBLEMS = {
    "slow": ["is slower than usual", "is responding slowly"],
    "down": ["is unavailable", "cannot be reached"],
    "errors": ["is returning errors", "is failing for some requests"],
}
STATES = {
    "investigating": ["We are looking for the cause.", "Our engineers are investigating."],
    "fixing": ["We have found the cause, and a fix is on its way.", "A fix is being rolled out."],
}
OPENINGS = [
    "Our {service} service {problem} in {region}.",
    "In {region}, the {service} service {problem}.",
]


def rows() -> list[dict[str, str]]:
    chance, made = random.Random(0), []
    for service, region, problem, state in itertools.product(SERVICES, REGIONS, PROBLEMS, STATES):
        opening = chance.choice(OPENINGS).format(
            service=service, region=region, problem=chance.choice(PROBLEMS[problem])
        )
        made.append(
            {
                "prompt": f"service: {service}, region: {region}, problem: {problem}, state: {state}",
                "response": f"{opening} {chance.choice(STATES[state])}",
            }
        )
    chance.shuffle(made)
    return made


if __name__ == "__main__":
    Path("notices.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()))
    print(f"Wrote {len(rows())} rows to notices.jsonl.")
