"""Plot the predictions of a boosted model after increasing numbers of rounds."""

import matplotlib.pyplot as plt
import numpy as np

import dtrees

PLOTTED_ROUNDS = (1, 3, 10, 30, 100)


def main(n_rows: int = 1000) -> None:
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (2 * n_rows, 1))
    y = X[:, 0] * np.sin(X[:, 0]) + rng.normal(0, 1, len(X))
    train, test = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
    model = dtrees.GradientBoostingRegressor(n_estimators=100, max_depth=2, learning_rate=0.2)
    model.fit(*train, eval_set=[train, test])

    figure, axes = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
    grid = np.linspace(0, 10, 400)[:, np.newaxis]
    predictions = dict(enumerate(model.staged_predict(grid), 1))
    for ax, n_rounds in zip(axes.flat, PLOTTED_ROUNDS, strict=False):
        ax.scatter(*train, s=4, color="lightgrey")
        ax.plot(grid, predictions[n_rounds])
        ax.set(title=f"after round {n_rounds}", xlabel="x", ylabel="y")
    model.plot_learning_curves(ax=axes[1, 2]).legend(["train", "test"])
    figure.savefig("staged_predictions.png")
    print("Wrote staged_predictions.png")
    rmse = model.evaluate(*test)["rmse"]
    print(f"Test RMSE: {rmse:.2f} (the noise has a standard deviation of 1)")


if __name__ == "__main__":
    main()
