"""Python environments outside the checkout, made as a user would make them."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"


def run(*command, cwd, **env):
    """Returns the output of a command that must succeed."""
    variables = os.environ | {"PYTHONPATH": ""} | env
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.bin = folder, folder / "venv/bin"
        self.python = self.bin / "python"
        run(python, "-m", "venv", folder / "venv", cwd=folder)
        [self.packages] = folder.glob("venv/lib/*/site-packages")

    def run(self, program, *words, **env):
        return run(self.bin / program, *words, cwd=self.folder, **env)

    def install(self, installer, *words, **env):
        if installer == "pip":
            self.run("pip", "install", *words, **env)
        else:
            run(*UV, "pip", "install", "--python", self.python, *words, cwd=self.folder, **env)

    def versions(self):
        listed = json.loads(self.run("pip", "list", "--format=json"))
        return {each["name"].lower(): each["version"] for each in listed}
