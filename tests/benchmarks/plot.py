"""Draws the CPU benchmarks' latest results as build/bench/performance.png."""

import json

from matplotlib.figure import Figure
from measure import RESULTS


def rows(name):
    return json.loads((RESULTS / f"{name}.json").read_bytes())["rows"]


def across(name, work):
    """One row's figure for each contender."""
    row = next(row for row in rows(name) if row["work"] == work)
    return {key: value for key, value in row.items() if key != "work" and "/" not in key}


def main():
    waits = {row["stack"]: row["first audio s"] for row in rows("voice_first_audio")}
    panels = {
        "Seconds to first audio (less is better)": waits,
        "Seconds to transcribe clips (less is better)": across("transcribe", "one at a time, s"),
        "Tokens a second, 1 request": across("llm_cpu", "1 request, tokens/s"),
        "Tokens a second, 8 requests": across("llm_cpu", "8 requests, tokens/s"),
    }
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        colours = ["#0f766e" if name.startswith("msr") else "#a8b3bd" for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.3g", padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(RESULTS / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
