"""The position of a cut between the nearest values below and above it."""

import numpy as np

from dtrees_storage.jit import kernel

#: Below this magnitude, float32 represents the midpoint of any two integers exactly.
_FLOAT32_EXACT_MIDPOINT_LIMIT = 2**23


def compute_float_midpoints(lower_values: np.ndarray, upper_values: np.ndarray) -> np.ndarray:
    """Return float64 cuts in [lower_values, upper_values): midpoints, or else `lower_values`."""
    lower_values, upper_values = (
        lower_values.astype(np.float64) + 0.0,
        upper_values.astype(np.float64),
    )
    with np.errstate(invalid="ignore", under="ignore"):
        midpoints = lower_values / 2 + upper_values / 2
    return np.where(
        (lower_values <= midpoints) & (midpoints < upper_values), midpoints, lower_values
    )


@kernel
def align_to_float32(cuts: np.ndarray, lower_values: np.ndarray, upper_values: np.ndarray) -> None:
    """Move each cut to a float32 rounding boundary, keeping it in [lower_values, upper_values).

    All arrays are float64. A float64 value and its float32 rounding are then on the same side of
    the cut. A cut is unchanged if its two values are equal in float32, or if both are integers and
    the cut's magnitude is below `_FLOAT32_EXACT_MIDPOINT_LIMIT`.
    """
    infinity = np.float32(np.inf)
    for index in range(len(cuts)):
        cut, lower, upper = cuts[index], lower_values[index], upper_values[index]
        are_integers = np.floor(lower) == lower and np.floor(upper) == upper and upper < np.inf
        if are_integers and abs(cut) < _FLOAT32_EXACT_MIDPOINT_LIMIT:
            continue
        floor = np.float32(cut)
        floor = np.nextafter(floor, -infinity) if floor > cut else floor
        floor = max(min(floor, np.nextafter(np.float32(upper), -infinity)), np.float32(lower))
        boundary = (np.float64(floor) + np.float64(np.nextafter(floor, infinity))) / 2
        # `boundary` is halfway between two float32 values, so it rounds to the even neighbor.
        aligned = boundary if np.float32(boundary) == floor else np.nextafter(boundary, -np.inf)
        if np.isfinite(boundary) and lower <= aligned < upper:
            cuts[index] = aligned


def compute_integer_midpoints(lower_values: np.ndarray, upper_values: np.ndarray) -> np.ndarray:
    """Return floor((lower_values + upper_values) / 2) without overflow."""
    return (lower_values & upper_values) + ((lower_values ^ upper_values) >> 1)
