import ctypes
import re
import subprocess

import pytest

from headrace import _abi
from support import PACKAGE, ROOT

HEADER = PACKAGE / "headrace.h"


def build_and_run(compiler, source, directory):
    program = directory / "program"
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{PACKAGE}", f"-L{PACKAGE}", f"-Wl,-rpath,{PACKAGE}"]
    subprocess.run([*compiler.split(), source, *flags, "-lheadrace", "-o", program], check=True)
    return subprocess.check_output(program, text=True)


@pytest.mark.parametrize("compiler", ["gcc -std=c99", "g++ -std=c++11 -x c++"])
def test_a_client(compiler, tmp_path):
    assert build_and_run(compiler, ROOT / "cmd/libheadrace/testdata/client.c", tmp_path) == "ok\n"


def test_python_agrees_with_the_header(tmp_path):
    structures = {
        "error": _abi.Failure,
        "result": _abi.Outcome,
        "memory": _abi.Loan,
        "batch": _abi.Batch,
        "want": _abi.Want,
        "open_options": _abi.OpenOptions,
        "live_tensor": _abi.LiveTensor,
        "offer": _abi.Offer,
        "ranks": _abi.Ranks,
        "event": _abi.Event,
    }
    facts = [f"HEADRACE_VERSION == {len(_abi._ERRORS)}"]
    for name, structure in structures.items():
        facts.append(f"sizeof(headrace_{name}) == {ctypes.sizeof(structure)}")
        facts += [
            f"offsetof(headrace_{name}, {field}) == {getattr(structure, field).offset}"
            for field, _ in structure._fields_
        ]
    source = tmp_path / "facts.c"
    checks = "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    source.write_text(f"#include <stddef.h>\n#include <headrace.h>\n{checks}int main(void) {{}}\n")
    build_and_run("gcc", source, tmp_path)

    declared = re.findall(r"^\w.*?headrace_(\w+)\((.*?)\);", HEADER.read_text().replace(",\n", ","), re.MULTILINE)
    assert {name for name, _ in declared} == {*_abi._CAN_FAIL, *_abi._OTHERS}
    for name, parameters in declared:
        assert len(getattr(_abi.lib, name).argtypes) == (parameters != "void") + parameters.count(","), name
