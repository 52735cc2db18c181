"""Print constraints that hold each of the package's dependencies at its declared floor."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
for requirement in [*project["dependencies"], *extras]:
    print(requirement.replace(">=", "=="))
