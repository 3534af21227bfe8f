"""torch's file format from before 1.6, parsed as data: no name in the file is imported or called.

A file holds five pickles (magic number, protocol version, system info, content, storage keys), followed by each
storage as an int64 element count and its little-endian elements. The opcodes are interpreted here because
`pickle.Unpickler`, even with a restricted `find_class`, allocates the sizes and hashes the keys that a file gives it.
"""

import math
import mmap
import pickletools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MAGIC_NUMBER, PROTOCOL_VERSION = 0x1950A86A20F9469CFC6C, 1001
MAX_DIMENSIONS = 16
STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
# Training checkpoints store scores and arguments with these constructors. Their results are read as None.
IGNORED_CONSTRUCTORS = {
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "_codecs.encode", "argparse.Namespace", "collections.Counter"),
}
_LITERAL_OPCODES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the saved containers, numbers and tensors. Dictionary items whose key is not a string are omitted."""
    # Unlike a file object, a memory map never allocates more for `read(size)` than the file holds.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # for escapes in damaged text
                return _Reader(data).read_checkpoint()
        except (LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
            raise ValueError(f"malformed pickle ({type(error).__name__})") from error


@dataclass(frozen=True)
class _Global:
    name: str


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._unallocated_bytes = data, len(data)
        self._storages: dict[str, Tensor] = {}

    def read_checkpoint(self) -> Any:
        if (self._read_pickle(), self._read_pickle()) != (MAGIC_NUMBER, PROTOCOL_VERSION):
            raise ValueError("no torch header")
        _, content, keys = self._read_pickle(), self._read_pickle(), self._read_pickle()
        for key in _require_type(keys, list):
            storage = self._storages.pop(_require_type(key, str))
            element_count = int.from_bytes(self._data.read(8), "little")
            if element_count != len(storage) or storage.nbytes > len(self._data) - self._data.tell():
                raise ValueError("a storage is truncated or differs from its declared size")
            storage.view(torch.uint8).numpy().data[:] = self._data.read(storage.nbytes)
        if self._storages:
            raise ValueError("a storage has no data")
        return content

    def _read_pickle(self) -> Any:
        stack: list[Any] = []
        marked_stacks: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(self._data):  # type: ignore[arg-type]
            match opcode.name:
                case name if name in _LITERAL_OPCODES:
                    stack.append(argument)
                case name if name in _CONSTANT_OPCODES:
                    stack.append(_CONSTANT_OPCODES[name])
                case "EMPTY_LIST" | "EMPTY_DICT" as name:
                    stack.append([] if name == "EMPTY_LIST" else {})
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "MARK":
                    marked_stacks.append(stack)
                    stack = []
                case "TUPLE" | "APPENDS" | "SETITEMS" as name:
                    items, stack = stack, marked_stacks.pop()
                    _store_items(name, stack, items)
                case "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                    _store_items("TUPLE", stack, _pop_items(stack, int(name[-1])))
                case "APPEND":
                    _store_items("APPENDS", stack, _pop_items(stack, 1))
                case "SETITEM":
                    _store_items("SETITEMS", stack, _pop_items(stack, 2))
                case "GLOBAL":
                    stack.append(_Global(str(argument).replace(" ", ".")))
                case "STACK_GLOBAL":
                    stack.append(_Global(".".join(_require_type(part, str)[:100] for part in _pop_items(stack, 2))))
                case "REDUCE" | "NEWOBJ":
                    constructor, arguments = _pop_items(stack, 2)
                    stack.append(self._build_object(_require_type(constructor, _Global).name, arguments))
                case "BINPERSID":
                    stack.append(self._get_storage(stack.pop()))
                case "BUILD":  # attributes, such as a state_dict's `_metadata`, are not needed
                    stack.pop()
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name:
                    raise ValueError(f"opcode {name} is not allowed")
        return stack.pop()

    def _build_object(self, name: str, arguments: Any) -> Any:
        match name, _require_type(arguments, tuple):
            case "collections.OrderedDict", ():
                return {}
            case "collections.OrderedDict", (list() as pairs,):  # as Python 2 pickles it
                items = {key: value for key, value in (_require_type(pair, list) for pair in pairs) if type(key) is str}
                pairs.clear()  # or a memoized list could be copied any number of times
                return items
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", _:
                return self._build_tensor(*arguments[:4])
            case "torch._utils._rebuild_parameter", (Tensor() as tensor, *_):
                return tensor
            case _ if name in IGNORED_CONSTRUCTORS:
                return None
        raise ValueError(f"{name[:100]!r} is not allowed")

    def _get_storage(self, persistent_id: Any) -> Tensor:
        """Allocate the storage at its first use. It is filled once the pickles have been read."""
        _tag, storage_type, key, _device, element_count, view = _require_type(persistent_id, tuple)
        dtype = STORAGE_DTYPES[_require_type(storage_type, _Global).name]
        if _require_type(key, str) not in self._storages:
            self._unallocated_bytes -= _require_type(element_count, int) * dtype.itemsize
            if element_count < 0 or self._unallocated_bytes < 0:
                raise ValueError(f"storages exceed the file's {len(self._data):,} bytes")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        # Before torch 1.0, a storage could be a view (key, offset, element count) of another.
        return self._storages[key] if view is None else self._storages[key].narrow(0, view[1], view[2])

    def _build_tensor(self, storage: Any, offset: Any, size: Any, stride: Any) -> Tensor:
        if not len(_require_type(size, tuple)) == len(_require_type(stride, tuple)) <= MAX_DIMENSIONS:
            raise ValueError("a tensor's size and stride are invalid")
        # A stride or a dimension of 0 would let a small storage describe a shape of any size.
        if math.prod(max(_require_type(length, int), 1) for length in size) > len(self._data):
            raise ValueError(f"a tensor exceeds the file's {len(self._data):,} bytes")
        offset = _require_type(storage, Tensor).storage_offset() + _require_type(offset, int)
        return storage.as_strided(size, stride, offset)  # checks the storage's bounds


def _pop_items(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _store_items(opcode_name: str, stack: list[Any], items: list[Any]) -> None:
    if opcode_name == "TUPLE":
        stack.append(tuple(items))
    elif opcode_name == "APPENDS":
        _require_type(stack[-1], list).extend(items)
    else:  # hashing a key of another type could take unbounded time or recursion depth
        pairs = zip(items[::2], items[1::2], strict=True)
        _require_type(stack[-1], dict).update(pair for pair in pairs if type(pair[0]) is str)


def _require_type[Value](value: object, expected: type[Value]) -> Value:
    if not isinstance(value, expected):
        raise ValueError(f"expected {expected.__name__}, got {type(value).__name__}")
    return value
