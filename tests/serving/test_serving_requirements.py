import re
import tomllib

from conftest import ROOT


def test_serving_requirements_omit_only_training_and_download_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements-serving.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == [
        line
        for line in project["dependencies"]
        if not re.match("keras|scikeras|tensorflow|pooch", line)
    ]
