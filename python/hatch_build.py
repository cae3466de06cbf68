"""Builds the Go library and the command into the wheel."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("go") is None:
            sys.exit(
                "Building Headrace needs Go and a C compiler, and `go` is not on PATH. Install it from "
                "https://go.dev/dl/, or install a wheel made with `pip wheel .` on a machine that has it."
            )
        self.output = Path(tempfile.mkdtemp(prefix="headrace-build-"))
        # An editable install imports the package from the source tree.
        editable = version == "editable"
        library = (Path(self.root, "python/headrace") if editable else self.output) / "libheadrace.so"
        command = self.output / "headrace"
        self._build("libheadrace", self.output / library.name, "-buildmode=c-shared", cgo="1")
        self._build("headrace", command, cgo="0")
        shutil.move(self.output / library.name, library)

        build_data["shared_scripts"][str(command)] = "headrace"
        if not editable:
            build_data["force_include"][str(library)] = "headrace/libheadrace.so"
            for header in Path(self.root, "cmd/libheadrace").glob("headrace*.h"):
                build_data["force_include"][str(header)] = f"headrace/{header.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{_platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.output)

    def _build(self, name: str, target: Path, *flags: str, cgo: str) -> None:
        command = ["go", "build", "-ldflags=-s -w", *flags, "-o", str(target), f"./cmd/{name}"]
        if subprocess.run(command, cwd=self.root, env=os.environ | {"CGO_ENABLED": cgo}).returncode:
            shutil.rmtree(self.output)
            sys.exit(f"`go build` failed for {name}; see its output above.")


def _platform_tag() -> str:
    if sys.platform == "darwin":
        # Python may be built for two architectures, and Go builds for one.
        return f"macosx_12_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
