import sys

import pytest

from reidzoo.core.errors import ReidError, import_optional_module


@pytest.mark.parametrize(
    ("name", "extra", "minor_version", "expected"),
    [
        ("h5py", "cuhk03", 14, r"requires h5py\. .* run: pip install '\.\[cuhk03\]'$"),
        ("h5py", "cuhk03", 15, r"needs Python 3\.14 \(this is 3\.15\).* python3\.14 -m venv .*'\.\[cuhk03\]'$"),
        ("onnxruntime", "export", 15, r"needs Python 3\.14 \(this is 3\.15\).*'\.\[export\]'$"),
        ("faiss", "cpu", 15, r"requires faiss\. .* run: pip install '\.\[cpu\]'$"),
    ],
)
def test_missing_extra_error_names_required_python(name, extra, minor_version, expected, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ReidError, match=expected):
        patch.setitem(sys.modules, name, None)
        patch.setattr(sys, "version_info", (3, minor_version, 0))
        import_optional_module(name, extra)
