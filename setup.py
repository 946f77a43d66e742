"""Everything else is in pyproject.toml. This maps ``configs/`` into the package, so that wheels carry the recipes."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mmconsistent*"]), "mmconsistent.configs", "mmconsistent.configs._base_"],
    package_dir={"mmconsistent.configs": "configs"},
)
