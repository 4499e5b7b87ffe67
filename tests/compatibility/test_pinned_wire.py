"""No change to what crosses the wire goes unseen. In a CUDA session it changes the digest that the two ends compare.
Anywhere else it breaks a pin, until that protocol's version is raised."""

import hashlib
import re
import shutil
from pathlib import Path

import pytest
from c_facts import ROOT, Unit

SOURCES = ROOT / "src"
PINNED = Path(__file__).with_name("pinned")

# For each protocol: its version's name, and what in each file is on the wire. A pattern matches types, constants,
# macros and inline functions that the file itself defines.
PROTOCOLS = {
    "link": (
        "OB_PROTOCOL_VERSION",
        {
            "link/greeting.h": r"(?!ob_greeting_secrets|ob_transcript|OB_DRIVER_START_SECONDS).*",
            "link/frame.h": r"(?!ob_frame$|ob_frame_pool|ob_frame_own_size).*",
            "link/unix/byte_ring.h": r"ob_byte_ring",
            "link/unix/unix_transport.h": r".*",
            "link/rdma/rdma.h": r"OB_RDMA_(RING|WRITES|CREDITS)",
            "link/rdma/rdma_connect.c": r"invitation|offer",
            "protocol/nvml.c": r"struct header",
            "protocol/nvml.h": r"OB_NVML_(NULL|LABELS|MAX_BYTES|LIST_SESSIONS)|ob_nvml_session_pids",
            "protocol/smi.h": r".*",
            # What it takes to tell a CUDA client that its digest differs.
            "protocol/messages.h": r"ob_message_head|OB_MESSAGE_OPEN|ob_notice|OB_NOTICE_FATAL",
            "protocol/release.c": r"PARTS|PART_BITS",
        },
    ),
    "library": (
        "FORMAT",
        {
            "library/meeting.c": r"FORMAT|introduction",
            "library/endpoint.c": r"envelope",
            "library/placing.c": r"\w+_BITS",
        },
    ),
    "store": (
        "OB_STORE_FORMAT",
        {
            "store/message.h": r"(?!ob_item|ob_head|OB_STORE_MAX_(WAITS|PINS)).*",
            "store/message.c": r"wire_item",
            "store/tensor.c": r"SPLIT_FROM",
            "protocol/store_door.h": r".*",
        },
    ),
}
NOT_ON_THE_WIRE = "dial environment image job job_socket key release replica replica_poll servers shim_folder"
NOT_ON_THE_WIRE += " process_ids trace_spool twin"


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "api")
    import generator.cuda_tables

    return generator


def describe(path, wanted, tokens):
    unit, code = Unit(SOURCES / path), " ".join(tokens((SOURCES / path).read_text()))
    inline = {name: text for text, name in re.findall(r"static inline (\w+ (\w+) \(.*?\breturn .*?; \})", code)}
    macros = {name: text for name, text in unit.macros().items() if f"# define {name} " in code}
    enums = " , ".join(re.findall(r"\benum (?:\w+ )?\{(.*?)\}", code))
    constants = [name for name in re.findall(r"(?:^|,) +(\w+)", enums) if name in unit.constants]
    types = [name for name in unit.types if re.search(rf"\}} {name} ;|typedef \w+ {name} \(|\b{name} \{{", code)]
    facts = {name: list(unit.describe(name)) for name in types + constants}
    facts |= {name: [f"{name} is a macro:{text}"] for name, text in macros.items()}
    facts |= {name: [text] for name, text in inline.items()}
    found = [fact for name, each in facts.items() if re.fullmatch(wanted, name) for fact in each]
    assert found, f"nothing in {path} matches {wanted}"
    return found


def describe_nvml(build_dir):
    """A digest of each function's row in the generated table. A server says so if it lacks a function."""
    (table,) = build_dir.rglob("nvml_functions.c")
    rows = re.findall(r'\{\.name = "(\w+)", \.refused = false,(.*?)\n    \},', table.read_text(), re.DOTALL)
    assert rows
    return [f"{name} travels as {hashlib.sha256(''.join(row.split()).encode()).hexdigest()[:8]}" for name, row in rows]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_protocol_changes_only_with_its_version(protocol, build_dir, generator, hold):
    version_name, files = PROTOCOLS[protocol]
    facts = [fact for path, wanted in files.items() for fact in describe(path, wanted, generator.headers.tokens)]
    facts += describe_nvml(build_dir) if protocol == "link" else []
    (version,) = [fact.split()[-1] for fact in facts if fact.startswith(f"{version_name} = ")]
    hold(f"wire-{protocol}-{version}", facts, f"put it back, or raise {version_name} and delete that file")
    assert len(list(PINNED.glob(f"wire-{protocol}-*"))) == 1, "delete the pins of the version before"


def test_every_header_of_the_protocol_is_accounted_for(generator):
    covered = {path for pattern in generator.cuda_model.WIRE_HEADERS for path in SOURCES.glob(pattern)}
    covered |= {SOURCES / path for _, files in PROTOCOLS.values() for path in files}
    covered |= {SOURCES / f"protocol/{name}.h" for name in NOT_ON_THE_WIRE.split()}
    assert set((SOURCES / "protocol").rglob("*.h")) <= covered, "add it to WIRE_HEADERS, PROTOCOLS or NOT_ON_THE_WIRE"


@pytest.fixture
def digest_after(generator, tmp_path):
    """The digest of a small driver with our own wire headers, after one edit."""
    for folder in ("protocol", "content"):
        shutil.copytree(SOURCES / folder, tmp_path / "src" / folder, ignore=shutil.ignore_patterns("*.c", "cuda"))
    (tmp_path / "api/cuda").mkdir(parents=True)
    (tmp_path / "src/protocol/cuda").mkdir()
    files = dict.fromkeys(("cudaTypedefs.h", *generator.cuda_model.GRAPHICS_TYPEDEFS), "")
    files["cuda.h"] = "typedef int CUresult;\ntypedef struct CUstream_st *CUstream;\nCUresult cuFill(char *to, int n);"
    files["src/protocol/cuda/own.h"] = "typedef struct { int a, b; } ob_pair;\nCUresult obPair(ob_pair *pair);\n"
    files["api/cuda/all.api"] = "cuFill waited op=0 to=out[n]\nobPair waited op=1\n"
    files["api/cuda/all.api"] += "".join(f"cuProfiler{name} unsupported\n" for name in ("Initialize", "Start", "Stop"))
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def edit(old="", new=""):
        edited = [path for path in tmp_path.rglob("*.*") if old and old in path.read_text()]
        assert edited or not old
        for path in edited:
            path.write_text(path.read_text().replace(old, new))
        return generator.cuda_tables.digest(generator.cuda_model.load("cc", tmp_path, str(tmp_path)))

    return edit


def test_the_digest_follows_every_edit_to_a_cuda_sessions_wire_and_no_other(digest_after):
    digests = [digest_after()]
    assert (
        digest_after("/* Limits, which", "/* Bounds, which") == digest_after("int a, b;", "int a,\n  b;") == digests[0]
    )
    for old, new in [
        ("cuFill", "cuZero"),  # renumbers the commands
        ("to=out[n]", "to=inout[n]"),
        ("obPair waited", "obPair waited always"),
        ("int a,", "long a,"),
        ("typedef struct CUstream_st", "typedef struct CUevent_st *CUevent;\ntypedef struct CUstream_st"),
        ("OB_NOTICE_REPLY = 1", "OB_NOTICE_REPLY = 2"),
        ("((size_t)64 << 20)", "((size_t)65 << 20)"),
        ("OB_PACKING_WHOLE,", "OB_PACKING_NEW, OB_PACKING_WHOLE,"),
    ]:
        digests.append(digest_after(old, new))
        assert len(set(digests)) == len(digests), new
