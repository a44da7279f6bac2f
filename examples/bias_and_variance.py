"""Plot how a tree overfits, and the bias and variance of a tree, a forest and boosting."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import BaseEstimator

import dtrees

N_ROWS, NOISE_STD = 200, 0.4
GRID = np.linspace(0, 10, 200)[:, np.newaxis]


def compute_true_function(X: np.ndarray) -> np.ndarray:
    return np.sin(X[:, 0])


def generate_sample(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (N_ROWS, 1))
    return X, compute_true_function(X) + rng.normal(0, NOISE_STD, N_ROWS)


def plot_overfitting(ax: plt.Axes) -> None:
    depths, train, test = range(1, 13), generate_sample(0), generate_sample(1)
    trees = [dtrees.DecisionTreeRegressor(max_depth=depth).fit(*train) for depth in depths]
    for name, data in {"train": train, "test": test}.items():
        ax.plot(depths, [tree.evaluate(*data)["mse"] for tree in trees], label=name)
    ax.set(title="deeper trees overfit", xlabel="max_depth", ylabel="MSE")
    ax.legend()


def plot_refits(ax: plt.Axes, name: str, model: BaseEstimator, n_samples: int) -> None:
    """Fit `model` on `n_samples` independent training sets, and plot each fit's predictions."""
    samples = map(generate_sample, range(n_samples))
    predictions = np.array([model.fit(X, y).predict(GRID) for X, y in samples])
    squared_bias = ((predictions.mean(0) - compute_true_function(GRID)) ** 2).mean()
    variance = predictions.var(0).mean()
    summary = f"{name}: squared bias {squared_bias:.3f}, variance {variance:.3f}"
    print(summary)
    ax.plot(GRID, predictions.T, color="tab:blue", alpha=0.15)
    ax.plot(GRID, compute_true_function(GRID), color="black")
    ax.set(title=summary, xlabel="x", ylabel="y", ylim=(-2.2, 2.2))


def main(n_samples: int = 30) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    plot_overfitting(axes[0, 0])
    models = {
        "tree": dtrees.DecisionTreeRegressor(),
        "forest": dtrees.RandomForestRegressor(n_estimators=50),
        "boosting": dtrees.GradientBoostingRegressor(n_estimators=50, max_depth=2),
    }
    for ax, (name, model) in zip(axes.flat[1:], models.items(), strict=True):
        plot_refits(ax, name, model, n_samples)
    figure.savefig("bias_and_variance.png")
    print("Wrote bias_and_variance.png")


if __name__ == "__main__":
    main()
