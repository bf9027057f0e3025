"""The package as users install it, used away from the checkout."""

import shutil
import subprocess

import pytest
from helpers import ROOT, run_python, run_script

FOLDERS = ("actors", "devices", "engine")

WHEREABOUTS = """
    import sys
    import eagre as eg

    print(*(module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "eagre"), sep="\\n")
"""


def pip(*arguments):
    result = run_python("-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    assert result.returncode == 0, result.stdout + result.stderr


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in (*FOLDERS, "src"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(path, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=Add the sources"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    wheels, target = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("installed")
    pip("wheel", repository, "--wheel-dir", wheels)
    pip("install", *wheels.glob("eagre-*.whl"), "--target", target)
    return target


def test_the_wheel_holds_every_source_file_inside_one_package(installed):
    assert {path.parts[0] for path in files_in(installed) if ".dist-info" not in str(path)} == {
        "eagre",
        "pytest_eagre.py",
    }
    for folder in FOLDERS:
        assert files_in(installed / "eagre" / folder) == files_in(ROOT / folder)
    assert (installed / "eagre" / "py.typed").exists()


def test_the_installed_wheel_computes_beside_a_users_own_engine_module(installed, tmp_path):
    (tmp_path / "engine.py").write_text("FACTOR = 7\n")
    program = f"""{WHEREABOUTS}
    import engine

    assert float(eg.sum(eg.ones(3) * engine.FACTOR)) == 21
    """
    modules = run_script(tmp_path, program, PYTHONPATH=str(installed)).stdout.splitlines()
    assert {module.startswith(str(installed)) for module in modules} == {True}


def test_a_git_url_installs_the_same_files(repository, installed, tmp_path):
    target = tmp_path / "installed"
    pip("install", f"git+{repository.as_uri()}", "--target", target, "--no-compile")
    assert files_in(target / "eagre") == files_in(installed / "eagre")
    modules = run_script(tmp_path, WHEREABOUTS, PYTHONPATH=str(target)).stdout.splitlines()
    assert {module.startswith(str(target)) for module in modules} == {True}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_code_folder_cannot_be_imported_under_its_bare_name(folder):
    result = run_python("-c", f"import {folder}", cwd=ROOT)
    assert "ImportError" in result.stderr
    assert "use `import eagre`" in result.stderr
