"""Derives from NVIDIA's headers the test driver's tables, a list of entry points, and a library to link against.

usage: generate.py tables INCLUDE_DIR OUTPUT SOURCE...
       generate.py list|stub INCLUDE_DIR OUTPUT

This shares nothing with the client's generator on purpose: each checks the other.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

TYPEDEF = re.compile(r"typedef CUresult ?\(CUDAAPI ?\*PFN_(\w+?)_v(\d{4,5})(_pt[sd][sz])?\)\s*\(([^;]*)\);")


@dataclass(frozen=True)
class EntryPoint:
    name: str
    version: int
    plain_symbol: str
    suffix: str
    parameters: str

    @property
    def symbol(self) -> str:
        return self.plain_symbol + self.suffix

    def row(self, last_column: str) -> str:
        return f'    {{"{self.name}", {self.version}, {int(bool(self.suffix))}, {last_column}}},'


def entry_points(include: Path) -> list[EntryPoint]:
    """The nth version of a function is exported as NAME_vn."""
    found = TYPEDEF.findall((include / "cudaTypedefs.h").read_text())
    plain = {(name, int(version)) for name, version, suffix, _ in found if not suffix}
    entries = []
    for name, version, suffix, parameters in found:
        rank = sum(other == name and since <= int(version) for other, since in plain)
        entries.append(EntryPoint(name, int(version), name if rank <= 1 else f"{name}_v{rank}", suffix, parameters))
    return sorted(set(entries), key=lambda entry: (entry.name, entry.version, entry.suffix))


def per_thread_variant(entry: EntryPoint) -> str:
    arguments = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", entry.parameters))
    return f"""CUresult {entry.symbol}({entry.parameters})
{{
    td_per_thread_default = true;
    CUresult outcome = {entry.plain_symbol}({arguments});
    td_per_thread_default = false;
    return outcome;
}}"""


def tables(include: Path, sources: list[str]) -> list[str]:
    defined = {name for path in sources for name in re.findall(r"^CUresult (cu\w+)\(", Path(path).read_text(), re.M)}
    entries = entry_points(include)
    lines = ['#include "tables.h"']
    for entry in entries:
        if entry.plain_symbol in defined:
            lines.append(f"#undef {entry.plain_symbol}\nCUresult {entry.plain_symbol}({entry.parameters});")
            if entry.suffix:
                lines.append(per_thread_variant(entry))
    lines.append("const td_entry_point td_entry_points[] = {")
    lines += [entry.row(entry.symbol if entry.plain_symbol in defined else "NULL") for entry in entries]
    lines.append("    {0},\n};\nconst td_error td_errors[] = {")
    for name in re.findall(r"^\s+(CUDA_SUCCESS|CUDA_ERROR_\w+)\s+= \d+", (include / "cuda.h").read_text(), re.M):
        text = "no error" if name == "CUDA_SUCCESS" else name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        lines.append(f'    {{{name}, "{name}", "{text}"}},')
    return [*lines, "    {0},\n};"]


def main() -> None:
    mode, include, output, *sources = sys.argv[1:]
    if mode == "tables":
        lines = tables(Path(include), sources)
    elif mode == "stub":
        lines = [f"void {symbol}(void) {{}}" for symbol in sorted({e.symbol for e in entry_points(Path(include))})]
    else:
        lines = [entry.row(f'"{entry.symbol}"') for entry in entry_points(Path(include))]
    Path(output).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
