"""Fit a small decision tree, print its rules and plot it."""

import numpy as np
import pandas as pd

import dtrees


def make_loans(n_rows: int) -> pd.DataFrame:
    """Generate loans. P(unpaid) is 0.8 for large holiday loans and recent loans, otherwise 0.05."""
    rng = np.random.default_rng(0)
    loans = pd.DataFrame(
        {
            "amount": rng.integers(1, 200, n_rows) * 100,
            "purpose": rng.choice(["car", "holiday", "house", "school"], n_rows),
            "opened": np.datetime64("2024-01-01") + rng.integers(0, 365, n_rows),
        }
    )
    is_risky = (loans.amount > 9000) & (loans.purpose == "holiday") | (loans.opened > "2024-11-01")
    is_unpaid = rng.random(n_rows) < np.where(is_risky, 0.8, 0.05)
    return loans.assign(outcome=np.where(is_unpaid, "unpaid", "repaid"))


def main(n_rows: int = 20_000) -> None:
    tree = dtrees.DecisionTreeClassifier(max_leaf_nodes=4, max_bins=365)  # One bin per day.
    tree.fit(make_loans(n_rows), "outcome")
    print(tree.rules())
    print(tree.rules_table().to_pandas()[["rule", "cover"]].to_string(index=False))
    tree.plot_tree().figure.savefig("readable_tree.png")
    print("Wrote readable_tree.png")


if __name__ == "__main__":
    main()
