"""Runs the commands that each page shows, in their order. Every host becomes a server of the test's own, on loopback
and the test driver. test_docs.py checks those that cannot run so."""

import contextlib
import json
import re
import shlex
import shutil
import struct

import doc_pages
import pytest
from doc_pages import PAGES, ROOT, name_of
from shared_server import Lab

RUNS = re.compile(r"(\(umask \d+; )?([A-Z_]+=\S+ )*(outboard |build/|python train\.py|cc -Iinclude )")
HAS_ITS_OWN_TESTS = re.compile(r"rdma://|--paths |--via (slurm|kubernetes)")
STAND_INS = {
    "python": 'exec "$HOME/build/examples/saxpy"',
    "nvidia-smi": "echo a table",
    "ssh": """[ "$1" != -G ] || { echo hostname 127.0.0.1; exit; }; for last; do :; done; exec sh -c "$last" """,
}


def runnable(page):
    shown = (each.text for each in doc_pages.commands(page) if each.is_in_block)
    return [text for text in shown if RUNS.match(text) and not HAS_ITS_OWN_TESTS.search(text)]


class Reader(Lab):
    """A home folder that is also a checkout, with the files that the docs assume."""

    def __init__(self, build_dir, home):
        super().__init__(build_dir, home, on_gpu=False)
        for name, target in {"build": build_dir, "include": ROOT / "include", "examples": ROOT / "examples"}.items():
            (home / name).symlink_to(target)
        (home / "bin").mkdir()
        for name, script in STAND_INS.items():
            (home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (home / "bin" / name).chmod(0o755)
        header = json.dumps({"transformer.wte.weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        (home / "models/distilgpt2").mkdir(parents=True)
        (home / "models/distilgpt2/model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
        self.environment |= {
            "PATH": f"{home}/bin:{build_dir}/bin:{self.environment['PATH']}",
            "OUTBOARD_TEST_DEVICES": "2",
            "OUTBOARD_VIA_SERVE": f"--driver {self.driver}",
            "OUTBOARD_VIA_TUNNEL": "1",
        }
        self.open()
        for name in ("a.key", "b.key"):
            shutil.copy(self.key_file, home / name)

    def localize(self, text):
        def servers(found):
            first = f"unix://{self.home}/gpu.sock" if found[2].startswith("unix://") else self.server.address
            others = [self.serve().address for _ in range(found[2].count(","))]
            return found[1] + ",".join([first, *others])

        text = re.sub(r"(--server |OUTBOARD_SERVER=)(\S+)", servers, text)
        text = re.sub(r"(--listen|--metrics) (?!unix://)\S+", r"\1 127.0.0.1:0", text)
        text = re.sub(r"--listen unix://\S+", f"--listen unix://{self.home}/gpu.sock", text)
        text = re.sub(r"(/differ .*) 1000$", r"\1 2", text)
        text = text.replace("outboard restart", f"outboard restart {self.server.process.pid}")
        if re.search(r"outboard (kill|cache clear)", text):
            self.puppet()
            text = re.sub(r"kill \d+", f"kill {self.sessions()[0]['session']}", text)
        return text

    def follow(self, text):
        text = self.localize(text)
        if text.startswith("outboard serve"):
            self.open(*shlex.split(text)[2:])
            return
        done = self.finish("sh", "-c", text)
        assert done.returncode == 0, f"{text}\n{done.stdout}{done.stderr}"


@pytest.fixture
def reader(plain_test_driver, tmp_path):
    with contextlib.closing(Reader(plain_test_driver, tmp_path.resolve())) as made:
        yield made


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name_of)
def test_the_commands_run(reader, page):
    for text in runnable(page):
        reader.follow(text)


def test_the_sample_settings_are_valid(reader):
    (settings,) = doc_pages.blocks(ROOT / "docs/reference/settings.md", "ini")
    (keys,) = doc_pages.blocks(ROOT / "docs/server/sharing.md", "ini")
    (reader.home / "settings").write_text(settings)
    (reader.home / "keys").write_text(keys.replace("64 hexadecimal digits", "5e" * 32))
    reader.follow("outboard key list --settings settings --key-list keys | grep ada")
