"""Our OpenSSL is linked in and hidden: it and a program's own neither see nor disturb each other."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cli_rig import Rig

# With these defaults, an OpenSSL finds no algorithm at all.
ONLY_FIPS = """
openssl_conf = start
[start]
alg_section = algorithms
[algorithms]
default_properties = fips=yes
"""
LOADS_A_PROVIDER = """
openssl_conf = start
[start]
providers = providers
[providers]
foreign = foreign
[foreign]
module = {module}
activate = 1
"""
ROUND_TRIP = """
import ctypes
def round_trip():
    cuda, context, free = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(free)) == 0
"""
BESIDE_ITS_OWN = """
import hashlib, os, sys, _hashlib
if sys.argv[1] == "after":
    round_trip()
sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)
import ssl
own = ctypes.CDLL(_hashlib.__file__, os.RTLD_GLOBAL)
own.EVP_MD_fetch.restype = ctypes.c_void_p
assert own.EVP_default_properties_enable_fips(None, 1) and not own.EVP_MD_fetch(None, b"SHA384", None)
errors = own.ERR_peek_error()
round_trip()
assert own.EVP_default_properties_is_fips_enabled(None) and own.ERR_peek_error() == errors != 0
assert own.EVP_default_properties_enable_fips(None, 0) and ssl.create_default_context().get_ciphers()
own.OPENSSL_cleanup()
round_trip()
os._exit(0)
"""
FORKS_AMONG_THREADS = """
import os, signal, threading, outboard
def connect():
    with outboard.Store() as store:
        store.list()
def keep_connecting():
    while True:
        (thread := threading.Thread(target=connect)).start()
        thread.join()
threading.Thread(target=keep_connecting, daemon=True).start()
for _ in range(30):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        connect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
LAST_OF_ALL = """
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>
static int (*create_hub)(const void *key, size_t size, void **hub);
static void *hub, *key[4];
static void create_another(void)
{
    _exit(hub == NULL || create_hub(key, sizeof key, &hub) != 0);
}
int main(int count, char **arguments)
{
    atexit(create_another);
    create_hub = dlsym(dlopen(arguments[1], RTLD_NOW), "ob_hub_create");
    create_hub(key, sizeof key, &hub);
    return 1;
}
"""


@pytest.fixture
def rig(plain_test_driver, tmp_path):
    with contextlib.closing(Rig(plain_test_driver, tmp_path.resolve())) as made:
        yield made


def compile_c(source: str, output: Path, *flags: str) -> Path:
    subprocess.run(["cc", "-xc", "-", "-o", output, *flags], input=source, text=True, check=True)
    return output


@pytest.mark.parametrize(
    "file", ["bin/outboard", "lib/liboutboard.so", "lib/outboard/libcuda.so.1", "lib/outboard/libnvidia-ml.so.1"]
)
def test_no_symbol_can_meet_a_programs_tls_or_cpp_library(build_dir: Path, file: str) -> None:
    command = ["nm", "--dynamic", "--format=just-symbols", str(build_dir / file)]
    symbols = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert b"TLS_AES_128_GCM_SHA256" in (build_dir / file).read_bytes()
    theirs = r"_Z|SSL_|TLS_|OPENSSL_|OSSL_|ossl_|CRYPTO_|EVP_|ERR_|BIO_|HMAC|SHA|aes|gcm_"
    assert [name for name in symbols if re.match(theirs, name)] == []


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_programs_openssl_keeps_its_state_and_may_do_as_it_likes(plain_build, remote, order) -> None:
    if not pytest.importorskip("ssl").OPENSSL_VERSION.startswith("OpenSSL 3"):
        pytest.skip("this Python does not have OpenSSL 3")
    if not hasattr(pytest.importorskip("_hashlib"), "__file__"):
        pytest.skip("this Python has its OpenSSL built in")
    done = remote.run(sys.executable, "-c", ROUND_TRIP + BESIDE_ITS_OWN, order)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("configuration", [ONLY_FIPS, LOADS_A_PROVIDER], ids=["fips", "provider"])
def test_no_process_of_ours_obeys_the_machines_configuration(rig, configuration) -> None:
    ends_its_process = "#include <unistd.h>\n__attribute__((constructor)) static void end(void) { _exit(77); }"
    module = compile_c(ends_its_process, rig.home / "foreign.so", "-shared", "-fPIC")
    (rig.home / "openssl.cnf").write_text(configuration.format(module=module))
    # A confined worker may open what an OUTBOARD_TEST_ variable names.
    rig.environment |= {"OPENSSL_CONF": str(rig.home / "openssl.cnf"), "OUTBOARD_TEST_OPENSSL": str(rig.home)}
    assert rig.finish("openssl", "rand", "1").returncode != 0
    rig.serve()
    assert rig.cli("run", "--", sys.executable, "-Sc", ROUND_TRIP + "round_trip()").returncode == 0
    assert rig.cli("store", "ls").returncode == 0


def test_a_child_can_connect_whatever_its_parents_threads_were_doing(plain_test_driver, remote) -> None:
    done = remote.run(sys.executable, "-c", FORKS_AMONG_THREADS, env={"PYTHONPATH": f"{plain_test_driver}/lib/python"})
    assert done.returncode == 0, done.stderr


def test_the_library_works_in_the_last_exit_handler(plain_test_driver, tmp_path) -> None:
    subprocess.run([compile_c(LAST_OF_ALL, tmp_path / "last"), plain_test_driver / "lib/liboutboard.so"], check=True)
