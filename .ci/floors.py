"""Prints the floor of each dependency in pyproject.toml as an exact pin: `onnx>=1.21` gives `onnx==1.21`.

`make test-floors` installs these, so that a floor which the tests do not pass on cannot stay declared.
"""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if ">=" in requirement:
            print(requirement.replace(">=", "=="))
