"""Compiles the hot modules with mypyc when a wheel is built. Editable installs stay pure Python."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each line of this file is a glob of modules to compile, or with "!" of modules to leave out.
COMPILED_LIST = "compiled-modules.txt"


class CompileHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        if not _can_compile(scratch):
            if os.environ.get("TIDELOG_REQUIRE_COMPILED"):
                raise RuntimeError("no working C compiler with Python's headers was found")
            self.app.display_warning("No C compiler with Python's headers: building pure Python.")
            return
        for package in ("node/tidelog_node", "client/tidelog"):
            shutil.copytree(Path(self.root, package), scratch / Path(package).name)
        modules = _list_compiled_modules(Path(self.root, "node", COMPILED_LIST), scratch)
        compiler = Path(self.root, "node", "compile_modules.py")
        if subprocess.run([sys.executable, "-P", compiler, *modules], cwd=scratch).returncode:
            raise SystemExit("mypyc could not compile the modules; its messages are above")
        for library in (scratch / "compiled").rglob("*.so"):
            build_data["force_include"][str(library)] = str(
                library.relative_to(scratch / "compiled")
            )
        build_data.update(infer_tag=True, pure_python=False)


def _can_compile(scratch: Path) -> bool:
    probe = scratch / "probe.c"
    probe.write_text("#include <Python.h>\n")
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()
    command = [*compiler, "-fsyntax-only", "-I", sysconfig.get_path("include"), str(probe)]
    return bool(shutil.which(compiler[0])) and subprocess.run(command).returncode == 0


def _list_compiled_modules(listing: Path, root: Path) -> list[str]:
    modules: set[Path] = set()
    for line in listing.read_text().splitlines():
        if line.startswith("!"):
            modules -= set(root.glob(line[1:]))
        elif line and not line.startswith("#"):
            modules |= set(root.glob(line))
    return sorted(str(path.relative_to(root)) for path in modules if path.name != "__init__.py")
