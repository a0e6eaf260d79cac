"""The one wrapper of SciPy's L-BFGS-B."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.optimize


def minimize(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray] | None],
    starts: Sequence[np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    **options: float,
) -> tuple[np.ndarray, float]:
    """Descend from the best of the `starts`, each (P,), staying from `low` to `high`, both (P,).

    `loss` returns a value and its gradient, (P,), or None where it is undefined. `options` are
    SciPy's. Returns the end, (P,), and the loss there.
    """

    def guarded(position: np.ndarray) -> tuple[float, np.ndarray]:
        found = loss(position)
        if found is None or not np.isfinite(found[0]):
            return np.inf, np.zeros_like(position)
        return found[0], np.nan_to_num(found[1])

    start = min(starts, key=lambda each: guarded(each)[0]) if len(starts) > 1 else starts[0]
    bounds = scipy.optimize.Bounds(low, high)
    result = scipy.optimize.minimize(
        guarded, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return result.x, result.fun
