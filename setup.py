"""Builds the Cython kernels. Everything else is declared in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

flags = ["-O3", "-g0"]  # debug information only slows the build
kernels = [
    Extension(".".join(path.with_suffix("").parts[1:]), [str(path)], extra_compile_args=flags)
    for path in sorted(Path().glob("*/kvatlas_*/*.pyx"))
]
directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}

setup(
    ext_modules=cythonize(kernels, compiler_directives=directives),
    options={"build_ext": {"parallel": True}},
)
