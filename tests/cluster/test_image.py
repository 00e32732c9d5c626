"""When one of these fails, run cluster/image/lock.sh."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
IMAGE = {"python_version": "3.12", "sys_platform": "linux"}


def for_the_image(lines):
    found = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        canonicalize_name(one.name): one.specifier
        for one in found
        if one.name != "raysft" and (not one.marker or one.marker.evaluate(IMAGE))
    }


PINS = for_the_image((ROOT / "cluster/image/requirements.txt").read_text().splitlines())


def test_the_pins_meet_every_extra_but_dev():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = project["optional-dependencies"] | {"dev": [], "": project["dependencies"]}
    for lines in lists.values():
        for name, wanted in for_the_image(lines).items():
            assert str(PINS[name]).removeprefix("==") in wanted, name


def test_the_pins_are_the_tested_set():
    tested = for_the_image((ROOT / "constraints.txt").read_text().splitlines())
    both = tested.keys() & PINS.keys()
    assert "torch" in both
    assert {name: PINS[name] for name in both} == {name: tested[name] for name in both}
