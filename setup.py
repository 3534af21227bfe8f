"""Package lists only; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # Discovery cannot see that the top-level configs/ installs as reidzoo.configs.
    packages=[*find_packages(include=["reidzoo", "reidzoo.*"]), "reidzoo.configs"],
    package_dir={"reidzoo": "reidzoo", "reidzoo.configs": "configs"},
    package_data={
        "reidzoo": ["py.typed", "reports/page.html"],
        "reidzoo.configs": ["*.yaml", "model/*.yaml", "sweep/*.yaml"],
    },
)
