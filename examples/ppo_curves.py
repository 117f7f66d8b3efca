"""Train the agent of ppo.py on four environments and plot its learning curves. Needs matplotlib.

python examples/ppo_curves.py docs/ppo.png
"""

import sys

from ppo import run

STEPS = {
    "CartPole-v1": 200_000,
    "Pendulum-v1": 200_000,
    "TicTacToe": 200_000,
    "auction:Auction-v0": 50_000,
}
SEEDS = (0, 1, 2)


def main(path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(STEPS)), STEPS, strict=True):
        for seed in SEEDS:
            curve = run(name, STEPS[name], seed)
            axes.plot([step / 1000 for step in curve], list(curve.values()), label=f"seed {seed}")
        axes.set(title=name, xlabel="thousand steps")
    figure.axes[0].set_ylabel("training return")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "ppo.png")
