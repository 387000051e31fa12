"""The cache of compiled code."""

import os
import shutil
import subprocess
import sys

import polars as pl
import pytest

from roamcast.models import jit
from tests.support.helpers import roamcast

CALLER = """
from package.jit import jit
from package.constants import ANSWER

@jit
def answer():
    return ANSWER
"""


def test_an_edit_in_another_file_is_noticed_and_otherwise_the_cache_is_used(tmp_path):
    (package := tmp_path / "package").mkdir()
    shutil.copy(jit.__file__, package)
    (package / "caller.py").write_text(CALLER)
    code = "from package.caller import answer; print(answer(), answer.stats.cache_hits.total())"

    def answer_and_hits(answer):
        (package / "constants.py").write_text(f"ANSWER = {answer}")
        command = [sys.executable, "-B", "-c", code]
        return subprocess.check_output(command, cwd=tmp_path).split()

    assert list(map(answer_and_hits, (1, 1, 2))) == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]


@pytest.mark.exhaustive
def test_the_run_that_compiles_the_models_gives_the_same_bytes_as_later_ones(
    tmp_path, public_trace
):
    pl.read_parquet(public_trace("foursquare-nyc"))[:70_000].write_parquet(tmp_path / "a.parquet")
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (roamcast("replay", tmp_path / "a.parquet", env=env) for _ in range(2))
    assert "Compiling" in first.said and "Compiling" not in second.said
    assert first.lines == second.lines
