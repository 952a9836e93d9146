"""Builds what is compiled. Everything else is declared in pyproject.toml.

Cython kernels hold the loops over tokens, blocks and nodes. mypyc compiles the plain modules that
run for every placement, which compiled.txt lists. KVATLAS_INTERPRETED=1 leaves those as they are.
"""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

BUILDING = not {"bdist_wheel", "build", "build_ext", "editable_wheel"}.isdisjoint(sys.argv)
ROOTS = sorted({path.parts[0] for path in Path().glob("[!.]*/kvatlas*/__init__.py")})


def kernels() -> list[Extension]:
    sources = sorted(Path().glob("[!.]*/kvatlas_*/**/*.pyx"))
    for stub in Path().glob("[!.]*/kvatlas_*/**/*.pyi"):
        if not stub.stem.endswith("_pb2") and stub.with_suffix(".pyx") not in sources:
            raise SystemExit(f"{stub} describes a kernel that this build would miss")
    for source in sources:
        if not source.with_name("__init__.py").exists():
            raise SystemExit(f"{source} is in no package, so this build would miss it")
    flags = ["-O3", "-g0"]  # debug information only slows the build
    extensions = [
        Extension(".".join(path.with_suffix("").parts[1:]), [str(path)], extra_compile_args=flags)
        for path in sources
    ]
    directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
    directives |= {"auto_pickle": False, "binding": False}  # less to compile
    return cythonize(extensions, include_path=ROOTS, compiler_directives=directives)


def decision_path() -> list[Extension]:
    modules = []
    for pattern in Path("compiled.txt").read_text().split():
        if not (found := sorted(Path().glob(pattern))):
            raise SystemExit(f"{pattern}, in compiled.txt, names no file")
        modules += found
    if os.environ.get("KVATLAS_INTERPRETED"):
        for path in modules:  # One that was built in place would hide its source.
            for built in path.parent.glob(f"{path.stem}.*.so"):
                built.unlink()
        return []
    from mypyc.build import mypycify

    # Only kvatlas's own types count, so the build needs none of its dependencies.
    os.environ["MYPYPATH"] = os.pathsep.join(ROOTS)
    flags = "--config-file= --no-site-packages --ignore-missing-imports --follow-imports=silent"
    arguments = [*flags.split(), *map(str, modules)]
    return mypycify(arguments, opt_level="1", debug_level="0", group_name="kvatlas_core._decisions")


setup(
    ext_modules=[*(decision_path() if BUILDING else []), *kernels()],
    options={"build_ext": {"parallel": True}},
)
