"""Lists of names from the headers of CUPTI, the library through which profilers watch CUDA."""

import re
from collections.abc import Iterator
from pathlib import Path


def find_all(pattern: str, headers: list[Path]) -> list[str]:
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(path.read_text(errors="replace") for path in headers), flags=re.S)
    return sorted(set(re.findall(pattern, text)))


def driver_functions(include: Path) -> list[str]:
    """Those that have a callback id."""
    return find_all(r"CUPTI_DRIVER_TRACE_CBID_(cu\w+)", [include / "cupti_driver_cbid.h"])


def names_header(include: Path) -> Iterator[str]:
    lists = {
        "OB_CUPTI_NAMES": find_all(r"CUptiResult\s+(?:CUPTIAPI\s+)?(cupti\w+)\s*\(", sorted(include.glob("cupti*.h"))),
        "OB_CUPTI_RESULTS": find_all(r"(CUPTI_SUCCESS|CUPTI_ERROR_\w+)\s*=", [include / "cupti_result.h"]),
    }
    for macro, names in lists.items():
        yield f"#define {macro}(EACH) {' '.join(f'EACH({name})' for name in names)}"
