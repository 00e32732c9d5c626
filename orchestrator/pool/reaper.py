"""Waits for the driver to end, however it does, then ends what is left of its private Ray.

Ray's agents outlive a killed driver. Run as a script, with Ray's folder as its argument.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def clean_up(folder: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            signs = process.cmdline()
            if process.name().startswith("ray::"):  # It has replaced its arguments with a title.
                signs = [file.path for file in process.open_files()]
            if any(f"{folder}/session_" in sign for sign in signs):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    clean_up(sys.argv[1])
