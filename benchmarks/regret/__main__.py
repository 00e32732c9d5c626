"""Replays search policies against the exhaustive grids in curves/, in seconds.

python -m benchmarks.regret
"""

from benchmarks.regret.replay import POLICIES, grids, replay


def main():
    print("| Policy | Task | Winner | Regret | Tied | Price in runs | Share of the grid's steps |")
    print("| --- " * 7 + "|")
    for name, make in POLICIES.items():
        for task, grid in grids().items():
            found = replay(grid, *make(grid))
            rate, rank = found.winner
            cells = [name, task, f"{rate:g}, rank {rank}", f"{found.regret:.1%}"]
            cells += ["yes" if found.tied else "no", f"{found.runs:.1f}", f"{found.share:.0%}"]
            print(f"| {' | '.join(cells)} |")


main()
