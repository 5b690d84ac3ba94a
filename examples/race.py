"""Races the classic update rules down the Beale function and off a saddle, each in a session of its own.

Start `gradwire serve`, then run `python examples/race.py [PICTURE]`. It needs matplotlib.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import gradwire

# Label → the rule, as Ruder's overview has it, and a colour that the colour-blind can tell apart.
RULES = {
    "SGD": ({"name": "sgd", "momentum": 0}, "#000000"),
    "Momentum": ({"name": "sgd"}, "#0072b2"),
    "Nesterov": ({"name": "sgd", "nesterov": True}, "#56b4e9"),
    "Adagrad": ({"name": "adagrad"}, "#009e73"),
    "Adadelta": ({"name": "adadelta", "eps": 1e-5}, "#cc79a7"),
    "RMSprop": ({"name": "rmsprop"}, "#e69f00"),
    "Adam": ({"name": "adam"}, "#d55e00"),
}


@dataclass
class Course:
    title: str
    height: Callable
    start: tuple[float, float]
    rates: tuple[float, ...]  # in the order of RULES
    goal: str
    distance: Callable  # what the lower panel shows
    finished: Callable
    window: tuple[float, float, float, float]

    def gradient(self, point):
        """By the complex step, which is exact to rounding."""
        return np.array([self.height(*(point + 1e-30j * axis)).imag * 1e30 for axis in np.eye(2)])


BEALE = Course(
    "The Beale function",
    lambda x, y: (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2,
    start=(1.0, 1.5),
    rates=(0.01, 0.002, 0.002, 0.5, 0.3, 0.02, 0.1),
    goal="distance from the minimum",
    distance=lambda x, y: np.hypot(x - 3, y - 0.5),
    finished=lambda distance: distance < 0.1,
    window=(-0.5, 3.6, -1.7, 1.8),
)
SADDLE = Course(
    "The saddle x² − y²",
    lambda x, y: x**2 - y**2,
    start=(-1.5, 1e-6),
    rates=(0.02, 0.02, 0.02, 0.2, 1.0, 0.02, 0.05),
    goal="distance from y = 0",
    distance=lambda x, y: abs(y),
    finished=lambda distance: distance > 1.5,
    window=(-1.7, 0.8, -0.2, 1.5),
)


def race(client, course, most_steps):
    """Label → the points that the rule visited, up to the finish."""
    paths = {}
    for (label, (rule, _)), lr in zip(RULES.items(), course.rates, strict=True):
        path = [np.array(course.start)]
        session = client.create(
            f"race-{label.lower()}",
            optimizer={**rule, "preset": "ruder", "lr": lr},
            parameters={"point": path[0]},
            if_exists="replace",
        )
        while len(path) <= most_steps and not course.finished(course.distance(*path[-1])):
            path.append(session.step({"point": course.gradient(path[-1])})["point"])
        session.delete()
        paths[label] = np.array(path)
    return paths


def draw(above, below, course, paths):
    left, right, bottom, top = course.window
    x, y = np.meshgrid(np.linspace(left, right, 300), np.linspace(bottom, top, 300))
    above.contour(x, y, np.arcsinh(10 * course.height(x, y)), 16, colors="#d0d0d0", linewidths=0.6)
    for (label, path), lr in zip(paths.items(), course.rates, strict=True):
        distances, style = course.distance(*path.T), {"color": RULES[label][1], "linewidth": 1.6}
        if label == "SGD":  # on the saddle, the two with momentum would hide it
            style |= {"linestyle": (0, (2, 2)), "zorder": 3}
        steps = f"{'' if course.finished(distances[-1]) else 'over '}{len(path) - 1} steps"
        above.plot(*path.T, **style)
        below.plot(np.arange(1, len(path)), distances[1:], label=f"{label}, rate {lr:g}: {steps}", **style)
    above.plot(*course.start, "o", color="black")
    above.annotate("start", course.start, (-10, 8), textcoords="offset points", ha="center")
    above.set(title=course.title, xlim=(left, right), ylim=(bottom, top), xlabel="x", ylabel="y")
    below.set(xlabel="step", ylabel=course.goal, xscale="log", yscale="log")
    below.spines[["top", "right"]].set_visible(False)
    below.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=9.5)


def main(client, picture="race.png", most_steps=1000):
    figure = Figure(figsize=(12, 8.5), layout="constrained")
    panels = figure.subplots(2, 2, height_ratios=(3, 2))
    results = [race(client, course, most_steps) for course in (BEALE, SADDLE)]
    for column, course, paths in zip(panels.T, (BEALE, SADDLE), results, strict=True):
        draw(*column, course, paths)
    panels[0, 0].plot(3, 0.5, "*", color="black", markerfacecolor="white", markersize=14)
    figure.savefig(picture, dpi=110)
    return results


if __name__ == "__main__":
    with gradwire.Client() as client:
        main(client, *sys.argv[1:])
