"""What a user installs, from a wheel or a git URL, works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fresh
import pytest

ROOT = Path(__file__).parent.parent
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*args, cwd):
    run(sys.executable, "-m", "pip", *args, *OFFLINE, cwd=cwd)


def files(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package).as_posix() for path in paths}


@pytest.fixture
def checkout(tmp_path):
    """A copy, since a build leaves files in its tree, and would pick up those that an earlier build left."""
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel_by_way_of_an_sdist(checkout):
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')", cwd=checkout)
    (sdist,) = checkout.glob("dist/*.tar.gz")
    pip("wheel", sdist, "--wheel-dir", "dist", cwd=checkout)
    (wheel,) = checkout.glob("dist/*-py3-none-any.whl")
    return wheel


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    for command in (["init"], ["add", "."], ["commit", "--message", "All of it"]):
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        run(*git, *command, cwd=checkout, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel_by_way_of_an_sdist, git_url])
@pytest.mark.thorough(source=[git_url])
def test_an_installed_copy_is_whole_and_explains_a_kernel(source, checkout, tmp_path):
    site = tmp_path / "site"
    expected = files(checkout / "src" / "gemmsmith")
    pip("install", source(checkout), "--target", site, "--no-compile", cwd=tmp_path)
    shutil.rmtree(checkout)

    assert files(site / "gemmsmith") == expected
    assert "py.typed" in expected and any(name.endswith(".cuh") for name in expected)
    assert list(site.glob("gemmsmith-*.dist-info/licenses/LICENSE"))

    # The environment has gemmsmith too. The mark shows that this copy ran, and read its own headers.
    for header in site.rglob("*.cuh"):
        header.write_text(header.read_text() + "// from the installed copy\n")
    command = (site / "bin" / "gemmsmith", "explain", "512x512x512", "-e", "swiglu", "--source")
    kernel = fresh.run(*command, first_on_path=[site])
    assert "wgmma" in kernel and "// from the installed copy" in kernel


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_passes_its_own_checks(example):
    assert fresh.run(example)


def test_the_scripts_can_use_an_existing_environment(tmp_path):
    found = run(
        *(ROOT / "scripts" / "python", "-c", "import os, sys; print(sys.prefix, os.environ['PYTHONPATH'], sep='\\n')"),
        cwd=tmp_path,
        GEMMSMITH_PYTHON=sys.executable,
        PYTHONPATH="",
    )

    assert found.splitlines() == [sys.prefix, str(ROOT / "src")]
