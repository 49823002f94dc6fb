"""`python -m benchmarks.picture docs/gantt.png` draws the README's picture from the recordings."""

import sys

from matplotlib.figure import Figure

import lab

if __name__ == "__main__":
    figure = Figure(figsize=(10, 6.7))
    lab.recording("naive").plot(figure.add_axes((0.11, 0.575, 0.86, 0.34)))
    lab.recording("repaired").plot(figure.add_axes((0.11, 0.115, 0.86, 0.23)))
    figure.savefig(sys.argv[1], dpi=120)
