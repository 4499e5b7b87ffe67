"""The library's limit on counts. tests/library/ has those on sizes."""

import ctypes

import pytest
from load_rig import full_only

OK, UNREACHABLE = 0, 4
KEY = b"a key that is long enough"


@full_only
@pytest.mark.usefixtures("test_driver_only", "all_descriptors")
def test_a_listener_holds_only_so_many_endpoints_that_nobody_accepts(build_dir):
    library = ctypes.CDLL(build_dir / "lib/liboutboard.so")
    library.ob_listener_address.restype = library.ob_last_error.restype = ctypes.c_char_p
    hubs, listener, endpoint = [], ctypes.c_void_p(), ctypes.c_void_p()

    def new_hub():
        hubs.append(ctypes.c_void_p())
        assert library.ob_hub_create(KEY, ctypes.c_size_t(len(KEY)), ctypes.byref(hubs[-1])) == OK
        return hubs[-1]

    def connect(milliseconds):
        return library.ob_hub_connect(
            new_hub(), library.ob_listener_address(listener), milliseconds, ctypes.byref(endpoint)
        )

    try:
        assert library.ob_listener_open(new_hub(), b"127.0.0.1:0", None, None, ctypes.byref(listener)) == OK
        assert {connect(60_000) for _ in range(1024)} == {OK}
        assert connect(2000) == UNREACHABLE
        assert b"check that it accepts" in library.ob_last_error()
        assert library.ob_listener_accept(listener, 0, ctypes.byref(endpoint)) == OK
        assert connect(60_000) == OK
    finally:
        for hub in hubs:
            library.ob_hub_destroy(hub)
