import ctypes
from threading import Event
from unittest.mock import Mock

from reidzoo.runtime import allocator


def test_allocator_is_tuned_only_after_the_command_line_enables_it(monkeypatch):
    libc = Mock()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2"))
    monkeypatch.setattr(allocator, "_is_enabled", Event())
    with allocator.reuse_memory():
        assert not libc.mock_calls
    allocator.enable_memory_reuse()
    with allocator.reuse_memory():
        assert libc.mallopt.called
