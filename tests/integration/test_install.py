"""roamcast as users install it, run outside the checkout and beside a `models.py` of theirs.

By default the wheel is unpacked beside this environment's libraries, with PyTorch hidden. Under
--exhaustive, the wheel and the git repository are each installed into a new environment.
"""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.helpers import event, roamcast

ROOT = Path(__file__).parents[2]
PACKAGED = "roamcast", "models", "state", "stream"


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "-q", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGED:
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    pip(sys.executable, "wheel", "--no-deps", "--no-build-isolation", "-w", source, source)
    return next(source.glob("*.whl"))


def test_the_wheel_holds_every_file_in_one_package(wheel):
    expected = {
        f"{'roamcast/' * (name != 'roamcast')}{path.relative_to(wheel.parent)}"
        for name in PACKAGED
        for path in (wheel.parent / name).rglob("*")
        if path.is_file()
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name
    } == expected


@pytest.fixture(params=["unpacked", "wheel", "git"])
def installed(request, wheel, tmp_path, monkeypatch):
    """Has the tests' commands run an installed roamcast, and returns how it was installed."""
    place = tmp_path / "installed"
    if request.param == "unpacked":
        zipfile.ZipFile(wheel).extractall(place)
        (place / "torch.py").write_text("raise ImportError")
        (place / "sitecustomize.py").write_text("import sys; sys.modules['safetensors'] = None")
        monkeypatch.setenv("PYTHONPATH", str(place))
        for cache in (ROOT / "models").rglob("__pycache__"):  # Compiling again would take minutes.
            shutil.copytree(cache, target := place / "roamcast" / cache.relative_to(ROOT))
            for source in cache.parent.glob("*.py"):  # Numba goes by a source's date.
                shutil.copystat(source, target.with_name(source.name))
        python = sys.executable
    elif request.config.getoption("exhaustive"):
        subprocess.run([sys.executable, "-m", "venv", place], check=True)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        python = place / "bin" / "python"
        pip(python, "install", wheel if request.param == "wheel" else f"git+{ROOT.as_uri()}")
    else:
        pytest.skip("it takes minutes: pass --exhaustive")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models.py')")
    where = subprocess.check_output([python, "-c", "import roamcast; print(roamcast.__file__)"])
    assert where.startswith(bytes(place))
    original = servers.ROAMCAST[:]
    servers.ROAMCAST[:] = python, "-m", "roamcast"
    yield request.param
    servers.ROAMCAST[:] = original


def test_the_demo_a_replay_the_map_and_the_worker_run(installed, live, tmp_path):
    said = roamcast("demo", "--users", 2, "--days", 2).said
    assert "Compiling" in said or installed == "unpacked"
    roamcast("simulate", "--users", 2, "--days", 2, "--out", "city.csv")
    replayed = roamcast("replay", "city.csv")
    assert replayed.lines and "Compiling" not in replayed.said
    assert "[hgarn]" in roamcast("hgarn", "train", "city.csv", "--out", "m", fails=True).said
    http = live.worker().http()
    assert "roamcast" in http.get("/") and "Leaflet" in http.get("/map/leaflet.js")
    http.post(event(0, place="a"))
    live.wait_for(1)
    assert http.get("/users/u/forecast")["at"]["place"] == "a"


def test_it_runs_where_no_compiled_code_can_be_kept(monkeypatch):
    # Permissions would not stop root, so Numba is left only a place that cannot be made.
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setenv("NUMBA_CACHE_DIR", "/dev/null/cache")
    code = "from roamcast.models.geo import grid; print(grid.wrap(190.0))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"-170.0\n"
