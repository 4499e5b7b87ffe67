#!/usr/bin/env python3
"""Draws slowdown against round-trip time from the JSON of run.py, one panel a workload. Needs matplotlib."""

# mypy: disable-error-code="import-not-found"

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from results import NATIVE

COLUMNS = 4


def draw(axes: Any, summary: dict[str, Any]) -> None:
    runs = [run for run in summary["runs"] if run["through"] != NATIVE]
    times = sorted({run["rtt_ms"] for run in runs})
    for number, tool in enumerate(dict.fromkeys(run["through"] for run in runs)):
        own = [run for run in runs if run["through"] == tool]
        for field, style, label in (("step_ms", "o-", tool), ("over_ms", "^", f"{tool}, at least")):
            points = [run for run in own if run[field] and (field == "step_ms" or not run["step_ms"])]
            if points:
                places = [times.index(run["rtt_ms"]) for run in points]
                ratios = [run[field] / summary["native_step_ms"] for run in points]
                axes.plot(places, ratios, style, color=f"C{number}", label=label, markersize=4)
    axes.axhline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set(title=summary["workload"], yscale="log", xticks=range(len(times)), xticklabels=[f"{t:g}" for t in times])
    axes.minorticks_off()  # they would be most of an SVG


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write, such as slowdown.svg")
    parser.add_argument("results", type=Path, nargs="+", help="files that run.py --json wrote")
    options = parser.parse_args()
    summaries = [each for path in options.results for each in json.loads(path.read_text())["workloads"]]
    rows = math.ceil(len(summaries) / COLUMNS)
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(
        rows, COLUMNS, figsize=(11, 2.4 * rows), sharey=True, squeeze=False, layout="constrained"
    )
    legend = {}
    for axes, summary in zip(panels.flat, summaries, strict=False):
        draw(axes, summary)
        legend.update({label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)})
    for unused in panels.flat[len(summaries) :]:
        unused.set_visible(False)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    figure.supxlabel("round-trip time added, ms")
    figure.supylabel("time as a multiple of native")
    figure.savefig(options.picture, metadata={"Date": None} if options.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
