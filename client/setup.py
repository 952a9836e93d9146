"""Builds the client library alone, from the folders around this one. It needs the whole clone."""

import re
import runpy
import tomllib
from pathlib import Path

from setuptools import find_packages, setup

CHECKOUT = Path("..")  # setuptools refuses absolute paths
ROOTS = [CHECKOUT / name for name in ("core", "proto", "engines", "client", "routing")]
LIBRARIES = {"cachetools", "grpcio", "msgspec", "mypy-extensions", "protobuf", "webencodings"}
# Apart from the full build's files, and outside this folder, which an editable install puts on
# Python's path.
SCRATCH = CHECKOUT / "build" / "client"

settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
project = settings["project"]
kernels = runpy.run_path(str(CHECKOUT / "setup.py"))["kernels"]
packages = {
    name: str(root.joinpath(*name.split(".")))
    for root in ROOTS
    for name in find_packages(str(root), include=["kvatlas*"])
}
SCRATCH.mkdir(parents=True, exist_ok=True)

setup(
    version=project["version"],
    python_requires=project["requires-python"],
    install_requires=[
        each for each in project["dependencies"] if re.split(r"[^\w.-]", each)[0] in LIBRARIES
    ],
    extras_require={"text": project["optional-dependencies"]["text"]},
    packages=list(packages),
    package_dir=packages,
    package_data={"": settings["tool"]["setuptools"]["package-data"]["*"]},
    include_package_data=False,
    ext_modules=kernels(ROOTS),
    options={
        "build": {"build_base": str(SCRATCH)},
        "build_ext": {"parallel": True},
        "egg_info": {"egg_base": str(SCRATCH)},
    },
)
