"""Print a requirements file derived from pyproject.toml.

requirements.py lowest     every library at the lowest version that it allows
requirements.py archive    the libraries that go into the cluster archive
"""

import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
TESTED_EXTRAS = ("faiss", "tune")
# The cluster has its own PySpark, and only a driver imports the others. The command line's small
# libraries stay in the archive, so that a driver in cluster mode can start from it.
NOT_IN_ARCHIVE = {"pyspark", "matplotlib", "deltalake", "botocore"}


def parse_requirement(requirement):
    """Return the package name and its minimum version."""
    return re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()


def list_lowest_requirements(project):
    requirements = list(project["dependencies"])
    for extra in TESTED_EXTRAS:
        requirements += project["optional-dependencies"][extra]
    return [f"{name}=={version}" for name, version in map(parse_requirement, requirements)]


def list_archive_requirements(project):
    return [
        requirement
        for requirement in project["dependencies"]
        if parse_requirement(requirement)[0] not in NOT_IN_ARCHIVE
    ]


if __name__ == "__main__":
    list_requirements = {"lowest": list_lowest_requirements, "archive": list_archive_requirements}
    project_table = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
    print(*list_requirements[sys.argv[1]](project_table), sep="\n")
