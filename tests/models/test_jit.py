"""The cache of compiled code."""

import shutil
import subprocess
import sys

from roamcast.models import jit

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
