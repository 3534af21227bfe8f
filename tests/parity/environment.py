"""Import the authors' checkouts in isolation, and run their code and ours on a CPU in float64."""

import collections.abc
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

VARIABLES = {
    "MARKET1501": "the directory that contains Market-1501's bounding_box_train",
    "BOT_CODE": "a checkout of michuanhaohao/reid-strong-baseline",
    "TORCHREID_CODE": "a checkout of KaiyangZhou/deep-person-reid",
    "TRANSREID_CODE": "a checkout of damo-cv/TransReID",
    "AGW_CODE": "a checkout of mangye16/Cross-Modal-Re-ID-baseline",
    "DEEN_CODE": "the DEEN directory in a checkout of ZYK100/LLCM",
}
# Tests change the working directory, so relative paths are resolved on import.
DIRECTORIES = {name: Path(os.environ[name]).resolve() for name in VARIABLES if os.environ.get(name)}


def require_directory(variable):
    if variable not in DIRECTORIES:
        pytest.skip(f"needs {variable}, {VARIABLES[variable]}")
    return DIRECTORIES[variable]


@contextmanager
def import_checkout(variable):
    """Make a checkout importable, and yield its path. Checkouts share module names, such as `model` and `utils`."""
    checkout = require_directory(variable)
    top_level_names = {path.stem for path in checkout.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    top_level_names.discard("tests")

    def unload_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in top_level_names]
        return {name: sys.modules.pop(name) for name in names}

    shadowed_modules = unload_modules()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(checkout)
            patch.setattr(sys, "dont_write_bytecode", True)
            removed_in_torch_2 = SimpleNamespace(container_abcs=collections.abc, string_classes=str)
            patch.setitem(sys.modules, "torch._six", removed_in_torch_2)
            yield checkout
    finally:
        unload_modules()
        sys.modules.update(shadowed_modules)


class Float64CpuMode(TorchFunctionMode):
    """Replace float32 with float64 and CUDA with the CPU in every torch call, and disable dropout."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.float:
            return arguments[0].double()
        if function in (torch.Tensor.cuda, torch.nn.functional.dropout):
            return arguments[0]
        if function is torch.Tensor.to and any(map(self.is_cuda_device, arguments)):
            return arguments[0]
        if function is torch.nn.functional.softplus:  # linear above 20, which is exact in float32 only
            return function(*arguments, threshold=40)
        arguments = [self.promote_dtype(value) for value in arguments]
        return function(*arguments, **{key: self.promote_dtype(value) for key, value in (keywords or {}).items()})

    @staticmethod
    def is_cuda_device(value):
        return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"

    @staticmethod
    def promote_dtype(value):
        return torch.float64 if value is torch.float32 else value


@contextmanager
def use_float64_cpu():
    torch.set_default_dtype(torch.float64)
    try:
        with Float64CpuMode():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
