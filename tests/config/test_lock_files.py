import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
EXTRAS["dev"].remove("kvgate[otel]")
WANTED = {
    "runtime": PROJECT["dependencies"],
    "dev": PROJECT["dependencies"] + EXTRAS["otel"] + EXTRAS["dev"],
}


def pins(kind):
    """Fails on any line that is not a plain pin, such as a registry's address or a path."""
    lines = (ROOT / "requirements" / f"{kind}.txt").read_text().splitlines()
    plain = re.compile(r"([a-z0-9-]+)==([\w.]+)( ; [^/]+)?")
    return {plain.fullmatch(line).group(1, 2) for line in lines if not line.startswith("#")}


@pytest.mark.parametrize("kind", WANTED)
def test_the_lock_file_meets_every_requirement(kind):
    pinned = dict(pins(kind))
    for requirement in map(Requirement, WANTED[kind]):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is not pinned: run scripts/lock"
        assert version in requirement.specifier, f"{requirement} is not met: run scripts/lock"


def test_users_get_the_versions_that_are_tested():
    assert pins("runtime") <= pins("dev")
