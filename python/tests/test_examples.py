import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "last"), [("update_weights", "server: version 4"), ("kv_cache", "decode: 96 blocks")])
def test_example(name, last, device):
    output = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py", "--device", device], text=True)
    assert last in output
