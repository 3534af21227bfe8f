"""The reader for torch's format from before 1.6, against torch's own writer and reader."""

import io
import os
import pickle
import random
import tracemalloc
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from reidzoo import ReidError
from reidzoo.runtime.legacy_checkpoint import STORAGE_DTYPES, read_legacy_checkpoint
from reidzoo.runtime.state_files import read_state_dict

FILE = Path("legacy.pth")
HEADER = b"".join(pickle.dumps(value, 2) for value in (torch.serialization.MAGIC_NUMBER, 1001, {}))


class Call:
    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


class StoragePickler(pickle.Pickler):
    def persistent_id(self, value):
        return value if type(value) is tuple and value[:1] == ("storage",) else None


def save_legacy(content, protocol=2):
    torch.save(content, FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


def write_tensor_file(count=4, offset=0, size=(4,), stride=(1,), view=None, keys=("0",), stored_count=4):
    """One tensor over a storage that holds 0, 1, 2, 3, in an OrderedDict as Python 2 pickles it."""
    storage = ("storage", torch.FloatStorage, "0", "cuda:0", count, view)
    content = Call(OrderedDict, [["weight", Call(torch._utils._rebuild_tensor, storage, offset, size, stride)]])
    StoragePickler(buffer := io.BytesIO(), 2).dump(content)
    data = stored_count.to_bytes(8, "little") + np.arange(4, dtype="<f4").tobytes()
    FILE.write_bytes(HEADER + buffer.getvalue() + pickle.dumps(list(keys), 2) + data)


def make_state_dict():
    matrix = torch.randn(3, 4)
    views = {"transposed": matrix.T, "slice": matrix[1:, ::2], "expanded": matrix[0].expand(2, 4)}
    special = {"scalar": torch.tensor(7), "empty": torch.zeros(0, 3), "parameter": torch.nn.Parameter(torch.randn(2))}
    by_dtype = {str(dtype): torch.arange(3).to(dtype) for dtype in STORAGE_DTYPES.values()}
    return torch.nn.BatchNorm1d(2).state_dict() | views | special | by_dtype


@pytest.mark.parametrize("name", ["osnet_x0_25_market1501.pth", "osnet_x0_25_msmt17.pth"])
def test_published_checkpoint_matches_torch_load(name, shared):
    expected = torch.load(shared / "data" / name, map_location="cpu", weights_only=False)
    assert_close(read_legacy_checkpoint(shared / "data" / name), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_training_checkpoint_round_trips(protocol):
    expected = make_state_dict()
    metadata = {"epoch": 2**40, "lr": 0.1, "name": "é", "flags": [True, None, (1, 2, 3, 4)]}
    scores = {"rank1": np.float32(0.9), "cmc": np.ones(3), "optimizer": {"state": {1: torch.ones(2)}}}
    save_legacy({"state_dict": expected, **metadata, **scores}, protocol)
    assert_close(read_state_dict(FILE), expected, atol=0, rtol=0)
    assert metadata.items() <= read_legacy_checkpoint(FILE).items()


def test_storage_view_adds_its_offset():
    write_tensor_file(view=("1", 1, 3), offset=1, size=(2,))
    assert read_legacy_checkpoint(FILE)["weight"].tolist() == [2, 3]


@pytest.mark.parametrize(
    "call",
    [Call(os.mkdir, "ran"), Call(eval, "open('ran', 'w')"), Call(torch.load, "ran"), Call(bytearray, 2**40)],
    ids=lambda call: call.function.__name__,
)
def test_unlisted_callable_is_rejected(call):
    save_legacy({"state_dict": call})
    with pytest.raises(ReidError, match="will not run") as error:
        read_state_dict(FILE)
    assert "is not allowed" in str(error.value.__cause__)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"count": 2**40}, "storages exceed"),
        ({"count": -1}, "storages exceed"),
        ({"count": 5, "stored_count": 5}, "truncated"),
        ({"stored_count": 3}, "declared size"),
        ({"keys": ()}, "no data"),
        ({"keys": ("0", "0")}, "malformed"),
        ({"offset": 1}, "malformed"),
        ({"offset": -1}, "malformed"),
        ({"stride": (2,)}, "malformed"),
        ({"stride": (-1,)}, "malformed"),
        ({"stride": (2**62,)}, "malformed"),
        ({"size": (2**40,), "stride": (0,)}, "tensor exceeds"),
        ({"size": (0, 2**40), "stride": (1, 1)}, "tensor exceeds"),
        ({"size": (1,) * 17, "stride": (1,) * 17}, "invalid"),
    ],
    ids=str,
)
def test_inconsistent_size_is_rejected(fields, message):
    write_tensor_file(**fields)
    with pytest.raises(ValueError, match=message):
        read_legacy_checkpoint(FILE)


@pytest.mark.parametrize(
    "opcodes",
    [
        pickle.BINBYTES + (2**31 - 1).to_bytes(4, "little"),
        pickle.BINBYTES8 + (2**33).to_bytes(8, "little"),
        pickle.NONE + pickle.LONG_BINPUT + (2**28).to_bytes(4, "little"),
        b"}" + pickle.NONE + pickle.TUPLE1 * 200_000 + pickle.NONE + pickle.SETITEM,
        b"}" + b"Nq\0" + (b"h\0" + pickle.TUPLE2 + b"q\0") * 100 + pickle.NONE + pickle.SETITEM,
    ],
    ids=["bytes_length", "bytes8_length", "memo_index", "deeply_nested_key", "exponential_key"],
)
def test_resource_use_is_bounded_by_file_length(opcodes):
    FILE.write_bytes(HEADER + opcodes + pickle.STOP + pickle.dumps([], 2))
    tracemalloc.start()
    try:
        with suppress(ValueError):
            read_legacy_checkpoint(FILE)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000 + 100 * len(opcodes)
    finally:
        tracemalloc.stop()


def test_every_truncation_is_rejected():
    save_legacy({"weight": torch.ones(3), "bias": torch.ones(2)})
    data = FILE.read_bytes()
    for length in range(len(data)):
        FILE.write_bytes(data[:length])
        with pytest.raises(ReidError, match="damaged"):
            read_state_dict(FILE)


def test_fuzzed_file_raises_value_error_or_gives_bounded_tensors():
    save_legacy(make_state_dict() | {"rank1": np.float32(0.9)})
    original, generator, accepted_count, trial_count = FILE.read_bytes(), random.Random(0), 0, 3000
    for _ in range(trial_count):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            start, source, length = *(generator.randrange(len(data)) for _ in range(2)), generator.choice((1, 1, 4, 20))
            patch = generator.choice((generator.randbytes(length), b"\xff" * length, data[source : source + length]))
            data[start : start + generator.choice((0, length, length))] = patch
        FILE.write_bytes(data)
        try:
            content = read_legacy_checkpoint(FILE)
        except ValueError:
            continue
        accepted_count += 1
        for value in content.values() if isinstance(content, dict) else ():
            if isinstance(value, torch.Tensor):
                assert max(value.clone().numel(), value.untyped_storage().nbytes()) <= len(data)
    assert 0 < accepted_count < trial_count / 2
