import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "file", ["bin/outboard", "lib/liboutboard.so", "lib/outboard/libcuda.so.1", "lib/outboard/libnvidia-ml.so.1"]
)
def test_no_symbol_can_meet_a_programs_tls_or_cpp_library(build_dir: Path, file: str) -> None:
    command = ["nm", "--dynamic", "--format=just-symbols", str(build_dir / file)]
    symbols = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert any(name.startswith("pthread_getspecific") for name in symbols)  # BoringSSL's, so it is in there
    assert [name for name in symbols if re.match(r"_Z|SSL_|OPENSSL_|CRYPTO_|EVP_|BIO_|SHA|aes|gcm_", name)] == []
