"""Compiles the named modules with mypyc into ./compiled, on every core. The wheel hook runs it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mypyc.build import mypycify
from setuptools import setup
from setuptools.command.build_ext import build_ext

# The node's own dependencies are not installed where a wheel is built.
MYPY_FLAGS = ["--ignore-missing-imports", "--follow-imports=silent", "--config-file="]
MODULES_PER_UNIT = 16


def merge_sources(sources: list[str]) -> list[str]:
    """Combine the modules' C files into fewer translation units.

    Each file includes the declarations of all modules, so parsing them for each is quadratic.
    """
    modules = [source for source in sources if Path(source).name.startswith("__native_tidelog")]
    units = []
    for start in range(0, len(modules), MODULES_PER_UNIT):
        unit = Path(modules[start]).with_name(f"unit{start}.c")
        names = [Path(module).name for module in modules[start : start + MODULES_PER_UNIT]]
        unit.write_text("".join(f'#include "{name}"\n' for name in names))
        units.append(str(unit))
    return units + [source for source in sources if source not in modules]


class ParallelBuild(build_ext):
    """Setuptools compiles an extension's files serially, and one extension has nearly all files."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda path: compile_files([path], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        self.parallel = os.cpu_count()
        super().build_extensions()


extensions = mypycify(
    MYPY_FLAGS + sys.argv[1:],
    opt_level=os.environ.get("MYPYC_OPT_LEVEL", "2"),
    debug_level="0",
    multi_file=True,
    group_name="tidelog_node.compiled",
)
for extension in extensions:
    extension.sources = merge_sources(extension.sources)
    extension.include_dirs.append("build/tidelog_node")  # Where mypyc puts the shared headers.
    # Calls between compiled functions can then be direct, and inlined.
    extension.extra_compile_args.append("-fvisibility=hidden")
setup(
    ext_modules=extensions,
    packages=[],
    cmdclass={"build_ext": ParallelBuild},
    script_args=["--quiet", "build_ext", "--build-lib", "compiled"],
)
