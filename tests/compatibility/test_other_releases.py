"""Each kind of client, and the server, meets a peer of another release, and says which to upgrade.
test_other_formats.c does the same for the protocols of the store and the library."""

import hmac
import platform
import re
import socket
import sys

import pytest
from c_facts import ROOT, Unit
from cli_rig import GREETING, VERDICT, greeting, mock_server

CUDA = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
NVML = "import ctypes; raise SystemExit(ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2() != 0)"
STORE = "import outboard; outboard.Store()"
LIBRARY = """
import ctypes, os
library, hub, endpoint = ctypes.CDLL('liboutboard.so.1'), ctypes.c_void_p(), ctypes.c_void_p()
library.ob_last_error.restype = ctypes.c_char_p
library.ob_hub_create(bytes(32), ctypes.c_size_t(32), ctypes.byref(hub))
library.ob_hub_connect(hub, os.environb[b'OUTBOARD_SERVER'], 10000, ctypes.byref(endpoint))
raise SystemExit(library.ob_last_error().decode())
"""
COMMANDS = [["run", "true"], ["status"], ["kill", "1"], ["store", "ls"], ["doctor"], ["nvidia-smi", "-L"]]


@pytest.fixture(scope="module")
def constants():
    return Unit(ROOT / "src/link/greeting.h").constants


@pytest.mark.parametrize(("step", "older"), [(+1, "client"), (-1, "server")])
def test_each_client_says_which_end_speaks_the_older_protocol(lab, constants, step, older):
    libraries = lab.build_dir / "lib"
    env = {"LD_LIBRARY_PATH": f"{libraries}/outboard:{libraries}", "PYTHONPATH": f"{libraries}/python"}
    programs = [[sys.executable, "-Sc", script] for script in (CUDA, NVML, STORE, LIBRARY)]
    for program in programs + [[lab.outboard, *command] for command in COMMANDS]:
        with mock_server(greeting(version=constants["OB_PROTOCOL_VERSION"] + step)) as address:
            done = lab.finish(*program, env=env | {"OUTBOARD_SERVER": address, "OUTBOARD_KEY": "5e" * 32})
        assert done.returncode != 0 and f"upgrade Outboard on the {older}" in done.stderr + done.stdout, program


def test_the_server_tells_its_version_whatever_is_asked(lab, constants):
    server, version = lab.open(), constants["OB_PROTOCOL_VERSION"]
    for request in [number for name, number in constants.items() if name.startswith("OB_REQUEST_")] + [999]:
        for other in (version - 1, version + 1):
            with server.connect() as client:
                client.sendall(greeting(other, request))
                assert GREETING.unpack(client.recv(GREETING.size, socket.MSG_WAITALL))[:2] == (b"OUTBOARD", version)


def test_a_request_of_a_later_release_is_told_to_upgrade_the_server(lab, constants):
    with lab.open().connect() as client, client.makefile("rb") as answers:
        ours = greeting(constants["OB_PROTOCOL_VERSION"], request=999)
        client.sendall(ours)
        transcript = ours + answers.read(GREETING.size)
        client.sendall(hmac.digest(bytes.fromhex(lab.key_file.read_text()), b"C" + transcript, "sha256"))
        outcome, reason, _ = VERDICT.unpack(answers.read(VERDICT.size))
    assert outcome == constants["OB_OUTCOME_REFUSED"] and b"upgrade Outboard there" in reason


@pytest.mark.skipif(platform.machine() != "x86_64", reason="finds the digest among the shim's instructions")
@pytest.mark.parametrize(
    ("digit", "has_other_commands", "advice"),
    [
        ("9", True, "upgrade Outboard on the server"),
        ("0", True, "upgrade Outboard on the client"),
        (None, True, "install the same one on both"),
        ("9", False, None),
    ],
)
def test_a_cuda_client_of_another_release_works_or_says_which_to_upgrade(lab, digit, has_other_commands, advice):
    """That client is a copy of the shim with other bytes for its release and its digest."""
    release = lab.cli("--version").stdout.split()[1]
    other = re.sub(r"\d", digit, release[:-1]) + "9" if digit else release
    digest = int(re.search(r"DIGEST UINT64_C\((\w+)\)", (lab.build_dir / "generated/calls.h").read_text())[1], 16)
    shim = (lab.build_dir / "lib/outboard/libcuda.so.1").read_bytes()
    for old, new in [
        (f".{release}\0".encode(), f".{other}\0".encode()),
        (digest.to_bytes(8, "little"), (digest ^ has_other_commands).to_bytes(8, "little")),
    ]:
        assert old in shim
        shim = shim.replace(old, new)
    (lab.home / "libcuda.so.1").write_bytes(shim)
    lab.open()
    done = lab.finish(sys.executable, "-Sc", CUDA, env={"LD_LIBRARY_PATH": str(lab.home)})
    assert (done.returncode, len(done.stderr.splitlines())) == ((1, 1) if advice else (0, 0)), done.stderr
    assert not advice or (advice in done.stderr and other in done.stderr and release in done.stderr)
