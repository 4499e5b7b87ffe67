"""The lists that go with the driver's functions: operation numbers, versions by name, error names."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

from . import cuda_server, headers
from .cuda_annotations import RUN_TIME_FLAGS
from .cuda_model import Api

PROFILER_VERSION = 4000


def digest(api: Api) -> str:
    """Differs between two builds that number, lay out or decode anything in a CUDA session differently."""
    wire = [list(api.calls), api.handle_types, api.wire_tokens, list(cuda_server.decoders(api))]
    return hashlib.sha256(repr(wire).encode()).hexdigest()[:16]


def header(api: Api) -> Iterator[str]:
    yield "#pragma once"
    yield from (f'#include "{name}"' for name in api.internal_headers)
    yield api.extra_declarations
    yield f"#define OB_CALLS_DIGEST UINT64_C(0x{digest(api)})"
    yield "typedef enum ob_op {"
    yield from (f"    OB_OP_{name}," for name in api.calls)
    yield from ("    OB_OP_COUNT", "} ob_op;", "typedef enum ob_handle_kind {")
    yield from (f"    OB_HANDLE_{name}," for name in api.handle_types)
    yield "} ob_handle_kind;"
    yield f"typedef struct ob_op_facts {{ const char *name; bool {', '.join(RUN_TIME_FLAGS)}; }} ob_op_facts;"
    yield "extern const ob_op_facts ob_ops[OB_OP_COUNT];"
    yield "const char *ob_result_name(CUresult result); /* null for an unknown code */"


def source(api: Api) -> Iterator[str]:
    yield from ('#include "generated/calls.h"', "const ob_op_facts ob_ops[OB_OP_COUNT] = {")
    for call in api.calls.values():
        flags = ", ".join(str(call.has(flag)).lower() for flag in RUN_TIME_FLAGS)
        yield f'    {{"{call.name}", {flags}}},'
    yield from ("};", "const char *ob_result_name(CUresult result)", "{", "    switch (result) {")
    yield from (f'    case {name}: return "{name}";' for name in headers.enum_values(api.text, "CUresult"))
    yield from ("    default: return NULL;", "    }", "}")


def variant_number(symbol: str) -> int:
    match = re.search(r"_v(\d+)$", symbol)
    return int(match[1]) if match else 1


def procedures(api: Api) -> Iterator[str]:
    """cudaTypedefs.h has one PFN_name_vVERSION for each of a name's symbols, in the same order."""
    versions: dict[str, set[int]] = defaultdict(set)
    for name, version in re.findall(r"\bPFN_(cu\w+?)_v(\d+)\s*\)", api.text):
        versions[name].add(int(version))
    symbols = defaultdict(list)
    for call in api.calls.values():
        if call.is_public:
            symbols[re.sub(r"_v\d+$", "", call.name)].append(call)

    yield from ('#include "client/process/proc_address.h"', '#include "generated/calls.h"')
    yield "const ob_procedure ob_procedures[] = {"
    for name, calls in sorted(symbols.items()):
        since = [PROFILER_VERSION] if name.startswith("cuProfiler") else sorted(versions[name])
        if len(since) != len(calls):
            raise calls[0].annotation.error(f"has {len(calls)} symbols but {len(since)} versions")
        for version, call in zip(since, sorted(calls, key=lambda call: variant_number(call.name)), strict=False):
            yield f'    {{"{name}", {version}, (void *){call.name}, (void *){call.per_thread_name or call.name}}},'
    yield from ("};", "const size_t ob_procedure_count = sizeof ob_procedures / sizeof *ob_procedures;")
