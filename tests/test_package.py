"""The package as users install it: into an environment that holds only what it declares."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys, pathlib, torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).requires_grad_(False)
x = torch.randn(3, 8)
torch.testing.assert_close(torch.compile(model, backend="fuseline", options={"strict": True})(x), model(x))

import fuseline

assert pathlib.Path(fuseline.__file__).is_relative_to(sys.prefix)
fuseline.explain(fuseline.compile(model, freeze=True, strict=True), x).save("report.html")
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def needed(requirements, extras=()):
    """The installed distributions that these stand for, with those that they need in turn."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        ):
            yield (distribution := metadata.distribution(requirement.name))
            yield from needed(distribution.requires or (), requirement.extras)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Links stand for the dependencies, which take gigabytes."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(root := tmp_path / "new environment", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    tops = {
        Path(distribution.locate_file(file.parts[0]))
        for distribution in needed(declared)
        for file in distribution.files
    }
    for top in tops:
        if top.name not in ("..", "__pycache__"):
            (packages / top.name).symlink_to(top)
    return root, packages


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed."""

    def ignored(folder, names):
        outputs = ["build"] if Path(folder) == ROOT else []
        return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *outputs)(folder, names)

    copy = shutil.copytree(ROOT, tmp_path / "repository", ignore=ignored)
    for command in (["init"], ["add", "."], ["commit", "--message", "All", "--no-gpg-sign"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *command, cwd=copy)
    return copy


def files_in(package):
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in found}


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_compiles_from_another_folder(way, environment, repository, tmp_path):
    (root, packages), pip = environment, (sys.executable, "-m", "pip", "--quiet")
    source = f"git+{repository.as_uri()}"
    if way == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "--python", root / "bin" / "python", "install", source)
    shutil.rmtree(repository)

    assert files_in(packages / "fuseline") == files_in(ROOT / "fuseline") >= {Path("py.typed")}
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run(root / "bin" / "python", "-c", PROGRAM, cwd=elsewhere)
    assert "layer_norm" in (elsewhere / "report.html").read_text()
    run(root / "bin" / "fuseline", "cache", "info", cwd=elsewhere)
