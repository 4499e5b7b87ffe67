"""The lists that go with the driver's functions: numbers, signatures, versions by name, error names."""

import re
from collections import defaultdict
from collections.abc import Iterator

from . import headers
from .cuda_annotations import RUN_TIME_FLAGS
from .cuda_model import Api, Call
from .cuda_signatures import Signature
from .output import function

PROFILER_VERSION = 4000


def by_number(api: Api) -> list[Call | None]:
    """Operations have their fixed numbers, which may leave gaps. The other functions follow, since the client counts
    and names those too."""
    operations = {call.number: call for call in api.calls.values() if call.crosses_wire}
    others = [call for call in api.calls.values() if not call.crosses_wire]
    return [*map(operations.get, range(max(operations, default=-1) + 1)), *others]


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", "#include <stdbool.h>", "#include <stddef.h>", "#include <stdint.h>")
    yield from (f'#include "{name}"' for name in api.internal_headers if name.startswith("protocol/cuda/"))
    yield api.extra_declarations
    yield "typedef enum ob_op {"
    yield from (f"    OB_OP_{call.name} = {number}," for number, call in enumerate(by_number(api)) if call)
    yield from ("    OB_OP_COUNT", "} ob_op;", "typedef enum ob_handle_kind {")
    yield from (f"    OB_HANDLE_{name}," for name in api.handle_types)
    yield "} ob_handle_kind;"
    yield f"typedef struct ob_op_facts {{ const char *name; bool {', '.join(RUN_TIME_FLAGS)}; }} ob_op_facts;"
    yield "extern const ob_op_facts ob_ops[OB_OP_COUNT];"
    yield "extern const uint64_t ob_signatures[OB_OP_COUNT]; /* zero for what is not an operation */"
    yield "uint64_t ob_signatures_digest(void); /* of them all */"
    yield "uint64_t ob_essential_signature(void); /* of those without which there is no session */"
    yield "const char *ob_result_name(CUresult result); /* null for an unknown code */"


def signatures(api: Api) -> Iterator[str]:
    operations = [call for call in by_number(api) if call and call.crosses_wire]
    yield "#define OB_MIX(hash, value) ((hash) * UINT64_C(0x9e3779b97f4a7c15) + (uint64_t)(value))"
    yield "const uint64_t ob_signatures[OB_OP_COUNT] = {"
    yield from (f"    [OB_OP_{call.name}] = {Signature(api, call).expression()}," for call in operations)
    yield "};"
    for name, calls in (
        ("ob_signatures_digest", operations),
        ("ob_essential_signature", [call for call in operations if call.has("essential")]),
    ):
        steps = (f"hash = OB_MIX(OB_MIX(hash, {call.number}), ob_signatures[{call.number}]);" for call in calls)
        yield from function(f"uint64_t {name}", [], ["uint64_t hash = 0;", *steps, "return hash;"])


def source(api: Api) -> Iterator[str]:
    yield from (f'#include "{name}"' for name in ("generated/calls.h", *api.internal_headers))
    yield from signatures(api)
    yield "const ob_op_facts ob_ops[OB_OP_COUNT] = {"
    for call in by_number(api):
        flags = ", ".join(str(bool(call and call.has(flag))).lower() for flag in RUN_TIME_FLAGS)
        yield f'    {{"{call.name if call else ""}", {flags}}},'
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
