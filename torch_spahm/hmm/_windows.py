"""The training sequences, whitened, and the sums that inference takes over them."""

from collections.abc import Sequence

import numpy as np

from torch_spahm.errors import InputError
from torch_spahm.hmm._chain import Timeline
from torch_spahm.hmm._moments import Whitening, with_ones

_JITTER = 1e-9
_NEGLIGIBLE = 1e-14


class Windows:
    """One row z = [1, window] for each frame that has `lags` frames before it.

    Each row stands for a little Gaussian blur around it, of a billionth of each column's
    variance. That makes a constant or repeated channel harmless: all states find it equally noisy.
    """

    def __init__(self, sequences: Sequence[np.ndarray], lags: int) -> None:
        parts = [np.hstack([x[:-1], x[1:]]) if lags else x for x in sequences if len(x) > lags]
        if (count := sum(map(len, parts))) < 2:
            hint = " An autoregressive model does not learn from a sequence's first frame."
            raise InputError(f"Expected at least 2 frames to learn from, got {count}.{hint * lags}")
        self.width = sequences[0].shape[1]
        self.time = Timeline([len(part) for part in parts])

        windows = np.concatenate(parts)
        varies = np.ptp(windows, axis=0) > 0
        mean = np.where(varies, windows.mean(0), windows[0])
        centred = windows - mean
        blur = np.diag(_JITTER * np.where(varies, centred.var(0), 1.0))
        self.whitening = Whitening(mean, np.linalg.cholesky(centred.T @ centred / count + blur))
        inverse = np.linalg.inv(self.whitening.root)
        self.rows = with_ones(centred @ inverse.T)
        self.log_jacobian = -count * np.log(self.whitening.root.diagonal()[-self.width :]).sum()
        self._blur = np.pad(inverse @ blur @ inverse.T, (1, 0))

    def __len__(self) -> int:
        return len(self.rows)

    def scatter(self, weights: np.ndarray, where: slice = slice(None)) -> np.ndarray:
        """Return Σ weight · z zᵀ over the rows `where`: (T,) to (1 + W, 1 + W)."""
        weights = weights[where]
        used = np.flatnonzero(weights > _NEGLIGIBLE)
        rows, weights = self.rows[where][used], weights[used]
        return (rows.T * weights) @ rows + weights.sum() * self._blur

    def log_densities(self, forms: np.ndarray) -> np.ndarray:
        """Return -½ zᵀ Q z for each row and each Q: (K, 1 + W, 1 + W) to (T, K)."""
        squares = np.stack([np.einsum("ti,ti->t", self.rows @ form, self.rows) for form in forms])
        return -(squares.T + (forms * self._blur).sum((1, 2))) / 2

    def scatter_by_state(self, path: np.ndarray, count: int, where: slice) -> np.ndarray:
        """Return `scatter` for each of `count` states, given a path over the rows `where`."""
        parts = (self.rows[where][path == state] for state in range(count))
        return np.array([rows.T @ rows + len(rows) * self._blur for rows in parts])

    def log_likelihoods(self, factors: np.ndarray, where: slice) -> np.ndarray:
        """Return the rows' log densities but for a constant: (K, D, 1 + W) factors to (T, K)."""
        flat = factors.reshape(-1, factors.shape[-1])
        residuals = (self.rows[where] @ flat.T).reshape(-1, *factors.shape[:2])
        scales = np.log(factors[:, :, -self.width :].diagonal(axis1=1, axis2=2)).sum(1)
        scales -= (factors @ self._blur * factors).sum((1, 2)) / 2
        return scales - np.einsum("tkd,tkd->tk", residuals, residuals) / 2
