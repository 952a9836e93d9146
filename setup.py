"""Builds what is compiled. Everything else is declared in pyproject.toml.

Cython kernels hold the loops over tokens, blocks and nodes. mypyc compiles the plain modules that
run for every placement, which compiled.txt lists. KVATLAS_INTERPRETED=1 leaves those as they are.

client/setup.py builds the client's kernels with `kernels` from here.
"""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

BUILDING = not {"bdist_wheel", "build", "build_ext", "editable_wheel"}.isdisjoint(sys.argv)
IN_PLACE = not {"editable_wheel", "--inplace"}.isdisjoint(sys.argv)


def kernels(roots: list[Path]) -> list[Extension]:
    """The Cython modules of the packages in these folders."""
    flags = ["-O3", "-g0"]  # debug information only slows the build
    extensions = []
    for root in roots:
        for stub in root.glob("kvatlas_*/**/*.pyi"):
            if not stub.stem.endswith("_pb2") and not stub.with_suffix(".pyx").exists():
                raise SystemExit(f"{stub} describes a kernel that this build would miss")
        for source in sorted(root.glob("kvatlas_*/**/*.pyx")):
            if not source.with_name("__init__.py").exists():
                raise SystemExit(f"{source} is in no package, so this build would miss it")
            name = ".".join(source.relative_to(root).with_suffix("").parts)
            extensions.append(Extension(name, [str(source)], extra_compile_args=flags))
    directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
    directives |= {"auto_pickle": False, "binding": False}  # less to compile
    return cythonize(extensions, include_path=[*map(str, roots)], compiler_directives=directives)


def decision_path(roots: list[Path]) -> list[Extension]:
    modules = []
    for pattern in Path("compiled.txt").read_text().split():
        if not (found := sorted(Path().glob(pattern))):
            raise SystemExit(f"{pattern}, in compiled.txt, names no file")
        modules += found
    if os.environ.get("KVATLAS_INTERPRETED"):
        return []
    from mypyc.build import mypycify

    # Only kvatlas's own types count, so the build needs none of its dependencies.
    os.environ["MYPYPATH"] = os.pathsep.join(map(str, roots))
    flags = "--config-file= --no-site-packages --ignore-missing-imports --follow-imports=silent"
    arguments = [*flags.split(), *map(str, modules)]
    return mypycify(arguments, opt_level="1", debug_level="0", group_name="kvatlas_core._decisions")


def remove_stale_modules(roots: list[Path]) -> None:
    """Python prefers a compiled module to its source, so an earlier build's would hide an edit."""
    for root in roots:
        for built in root.glob("kvatlas*/**/*.so"):
            if not built.with_name(built.name.split(".")[0] + ".pyx").exists():
                built.unlink()


if __name__ == "__main__":
    roots = sorted({path.parents[1] for path in Path().glob("[!.]*/kvatlas*/__init__.py")})
    if IN_PLACE:
        remove_stale_modules(roots)
    setup(
        ext_modules=[*(decision_path(roots) if BUILDING else []), *kernels(roots)],
        options={"build_ext": {"parallel": True}},
    )
