"""Exhaustive-search reference implementations of second-order trees for squared error."""

import heapq
import itertools

import numpy as np


def iter_left_masks(X):
    """Yield a mask of the rows that go left, for every binary split of `X`."""
    for values in X.T:
        for threshold, missing_goes_left in itertools.product(
            np.unique(values[~np.isnan(values)]), (0, 1)
        ):
            yield (values <= threshold) | (np.isnan(values) & bool(missing_goes_left))


def compute_gain(residuals, row_mask, goes_left):
    """Return the gain of splitting the rows in `row_mask` by `goes_left`, with reg_lambda=1."""

    def compute_score(mask):
        return residuals[mask].sum() ** 2 / (mask.sum() + 1)

    left_mask, right_mask = row_mask & goes_left, row_mask & ~goes_left
    return (
        compute_score(left_mask) + compute_score(right_mask) - compute_score(row_mask)
        if left_mask.any() and right_mask.any()
        else 0.0
    )


def predict_leaves(y, leaf_masks):
    predictions = np.full(len(y), y.mean())
    for row_mask in leaf_masks:
        predictions[row_mask] += (y - y.mean())[row_mask].sum() / (row_mask.sum() + 1)
    return predictions


def fit_best_first(X, y, max_leaves):
    left_masks, heap, tie_breaker = list(iter_left_masks(X)), [], itertools.count()

    def push_leaf(row_mask):
        gains = [compute_gain(y - y.mean(), row_mask, left_mask) for left_mask in left_masks]
        heapq.heappush(
            heap, (-max(gains), next(tie_breaker), row_mask, left_masks[np.argmax(gains)])
        )

    push_leaf(np.ones(len(y), bool))
    while len(heap) < max_leaves:
        *_, row_mask, left_mask = heapq.heappop(heap)
        push_leaf(row_mask & left_mask)
        push_leaf(row_mask & ~left_mask)
    return predict_leaves(y, [entry[2] for entry in heap])


def fit_symmetric(X, y, depth):
    leaf_masks = [np.ones(len(y), bool)]
    for _ in range(depth):
        left_mask = max(
            iter_left_masks(X),
            key=lambda left_mask: sum(
                max(compute_gain(y - y.mean(), row_mask, left_mask), 0) for row_mask in leaf_masks
            ),
        )
        has_gain = [compute_gain(y - y.mean(), row_mask, left_mask) > 0 for row_mask in leaf_masks]
        assert all(has_gain), "the reference requires a positive gain at every node"
        leaf_masks = [
            row_mask & branch_mask
            for row_mask in leaf_masks
            for branch_mask in (left_mask, ~left_mask)
        ]
    return predict_leaves(y, leaf_masks)
