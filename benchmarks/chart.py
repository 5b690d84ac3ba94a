"""Draws how many times as fast as its rival each path is, against its target."""

from itertools import groupby

from matplotlib.figure import Figure

_MET, _MISSED = "#2f7d5b", "#c8553d"


def draw(rows, path):
    rivals = [row for row in rows if row["target"] and row["against"].startswith(("torch RPC", "Flower"))]
    panels = [(title, list(group)) for title, group in groupby(sorted(rivals, key=_title), _title)]
    figure = Figure(figsize=(7.5, 0.27 * len(rivals) + 0.65 * len(panels)), layout="constrained")
    heights = [len(group) + 0.4 for _, group in panels]
    for (axes,), (title, group) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights), panels, strict=True
    ):
        ratios = [row["ratio"] for row in group]
        labels = [row["work"].partition(": ")[2] or row["size"] for row in group]
        colours = [_MET if row["ratio"] >= row["target"] else _MISSED for row in group]
        axes.bar_label(axes.barh(labels, ratios, 0.65, color=colours), fmt="%.2f×", padding=3, fontsize=9)
        axes.scatter([row["target"] for row in group], labels, marker="|", s=150, color="0.15", zorder=3)
        axes.set(xlim=(0, 1.15 * max(*ratios, 2.5)), xticks=[])
        axes.set_title(f"{title} (a tick marks the target)", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _title(row):
    return (
        f"{row['work'].partition(':')[0].capitalize().replace('Sdk', 'SDK')}: speed against {row['against']}"
    )
