import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[2]


def test_wheel_is_pure_python_and_contains_every_module_and_config():
    for name in ("reidzoo", "configs"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    (wheel,) = Path().glob("reidzoo-*-py3-none-any.whl")
    with ZipFile(wheel) as archive:
        archive.extractall("installed")
    source_files = [path for name in ("reidzoo", "configs") for path in Path("source", name).rglob("*.*")]
    installed_files = [
        Path("installed", "reidzoo" * (path.parts[1] == "configs"), *path.parts[1:]) for path in source_files
    ]
    assert [path for path in installed_files if not path.is_file()] == []
    code = "import reidzoo.config.recipes as r; print(r.CONFIGS, len(r.list_models()))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "installed"}, text=True
    )
    assert output.split() == [str(Path("installed/reidzoo/configs").absolute()), "17"]
