"""The model behind each task: how a site trains it, how it is fused, and how it predicts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import logsumexp, ndtri, softmax
from scipy.stats import Covariance, multivariate_normal
from sklearn.impute import KNNImputer
from sklearn.mixture import GaussianMixture

from torch_spahm import gp, mixtures
from torch_spahm._rounds.in_process import run_openly
from torch_spahm.aggregation import Arrays, Fused, Program, Site
from torch_spahm.gp._learners.classification import Classifier, fit_classifier, probabilities
from torch_spahm.tables._encoding import Encoding, TaskName

LEARNING_ROWS = 2000
"""The most rows of a site that set its points and kernel, or its first clusters."""

_ROWS_PER_POINT = 5  # a point starts as the average of this many
_ITERATIONS = 100
_EM_ROUNDS = 10
_REFINEMENT_ROUNDS, _REFINEMENT_ROWS = 3, 10_000
_Z95 = float(ndtri(0.975))

Predictions = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    """Inputs `x` are (N, D), and targets `y` (N,): standardised, or positions among the classes.

    Attributes:
        sites: How many sites' rows one client holds, and so how many times `LEARNING_ROWS` it gets.
        fine: Whether a regression adds the fine layer.
    """

    encoding: Encoding
    max_inducing: int = 1
    seed: int = 0
    sites: int = 1
    fine: bool = False

    metric: ClassVar[str]
    fused: ClassVar[type[Fused]] = gp.FusedGP

    def program(self) -> Program:
        raise NotImplementedError

    def train(self, x: np.ndarray, y: np.ndarray) -> Arrays:
        """Return a site's own model, as tensors that it can keep between rounds."""
        raise NotImplementedError

    def client(self, model: Arrays, x: np.ndarray, y: np.ndarray, people: Any = None) -> Site:
        """A site that has no model gets a client that can only add to the sums."""
        raise NotImplementedError

    def predict(self, fused: Any, x: np.ndarray) -> Predictions:
        """Return the columns of a prediction, in the target's own units or labels."""
        raise NotImplementedError

    def losses(self, fused: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each row's loss, (N,)."""
        raise NotImplementedError

    def score(self, mean_loss: Any) -> Any:
        """Turn a mean loss into the `metric`."""
        raise NotImplementedError

    def alone(self, model: Arrays, x: np.ndarray, y: np.ndarray) -> Any:
        """Return what one client predicts with, finished as a federation's model is."""
        return self.fused.from_arrays(run_openly(self._finishing(), [self.client(model, x, y)]))

    def _finishing(self) -> Program:
        return self.program()

    @property
    def _rows(self) -> int:
        return self.sites * LEARNING_ROWS

    def _num_points(self, x: np.ndarray) -> int:
        return max(1, min(self.max_inducing, len(x) // _ROWS_PER_POINT))


class Regression(Task):
    metric = "rmse"

    @property
    def _mode(self) -> str:
        return "fine" if self.fine else "exact"

    def program(self) -> Program:
        return gp.GPAggregator(
            self._mode,
            max_inducing=self.max_inducing,
            refinement_rounds=_REFINEMENT_ROUNDS,
            learning_rows=_REFINEMENT_ROWS,
            seed=self.seed,
        )

    def _finishing(self) -> Program:
        # One client has already trained its points and kernel on the bound that refining climbs.
        return gp.GPAggregator(self._mode, refinement_rounds=0, seed=self.seed)

    def train(self, x: np.ndarray, y: np.ndarray) -> Arrays:
        budget = {"max_iterations": _ITERATIONS, "max_rows": self._rows}
        return gp.fit_sparse_gp(x, y, self._num_points(x), self.seed, **budget).state_dict()

    def client(self, model: Arrays, x: np.ndarray, y: np.ndarray, people: Any = None) -> Site:
        return gp.GPClient(
            _loaded(gp.SparseGP(torch.zeros(1, x.shape[1])), model), x, y, groups=people
        )

    def predict(self, fused: gp.FusedGP, x: np.ndarray) -> Predictions:
        target = self.encoding.target
        assert target is not None
        found = fused.predict(x, observation_noise=True)
        mean = target.mean + target.scale * found.mean.numpy()
        reach = _Z95 * target.scale * found.variance.sqrt().numpy()
        return {"prediction": mean, "lower": mean - reach, "upper": mean + reach}

    def losses(self, fused: gp.FusedGP, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (fused.predict(x).mean.numpy() - y) ** 2

    def score(self, mean_loss: Any) -> Any:
        assert self.encoding.target is not None
        return self.encoding.target.scale * mean_loss**0.5


class Classification(Task):
    metric = "accuracy"

    def program(self) -> Program:
        return gp.GPAggregator("refine", max_inducing=self.max_inducing, seed=self.seed)

    def train(self, x: np.ndarray, y: np.ndarray) -> Arrays:
        sizes = len(self._classes), self._num_points(x), round(_ITERATIONS * self.sites**0.5)
        return fit_classifier(x, y, *sizes, self.seed).state_dict()

    def alone(self, model: Arrays, x: np.ndarray, y: np.ndarray) -> Classifier:
        return _loaded(Classifier(torch.zeros(1, x.shape[1]), len(self._classes)), model)

    def client(self, model: Arrays, x: np.ndarray, y: np.ndarray, people: Any = None) -> Site:
        return gp.GPClient(self.alone(model, x, y), x, y, groups=people)

    def predict(self, fused: gp.FusedGP, x: np.ndarray) -> Predictions:
        found = self._probabilities(fused, x)
        each = {f"probability_{c}": own for c, own in zip(self._classes, found.T, strict=True)}
        return {"prediction": np.array(self._classes, dtype=object)[found.argmax(1)], **each}

    def losses(self, fused: gp.FusedGP, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (self._probabilities(fused, x).argmax(1) != y).astype(np.float64)

    def score(self, mean_loss: Any) -> Any:
        return 1 - mean_loss

    @property
    def _classes(self) -> list[str]:
        return self.encoding.target.levels if self.encoding.target else []

    def _probabilities(self, fused: gp.FusedGP, x: np.ndarray) -> np.ndarray:
        latent = fused.predict(x)
        return probabilities(latent.mean, latent.variance).numpy()


class Clustering(Task):
    """Inputs have NaN for a blank, and `y` is not read."""

    metric = "log_likelihood"
    fused = mixtures.FusedMixture

    def program(self) -> Program:
        return mixtures.MixtureAggregator(_EM_ROUNDS, seed=self.seed)

    def train(self, x: np.ndarray, y: np.ndarray) -> Arrays:
        some = np.random.default_rng(self.seed).permutation(self._filled(x))[: self._rows]
        own = mixtures.DirichletProcessMixture(random_state=self.seed).fit(some)
        return mixtures.fuse_models([own]).to_arrays()

    def client(self, model: Arrays, x: np.ndarray, y: np.ndarray, people: Any = None) -> Site:
        if model:
            own = mixtures.FusedMixture.from_arrays(model).model
        else:
            own = GaussianMixture(1).fit(np.eye(2, x.shape[1]))
        return mixtures.MixtureClient(own, self._filled(x), groups=people)

    def predict(self, fused: mixtures.FusedMixture, x: np.ndarray) -> Predictions:
        shares = softmax(self._log_joint(fused, x), axis=1)
        return {"prediction": shares.argmax(1), "probability": shares.max(1)}

    def losses(self, fused: mixtures.FusedMixture, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -logsumexp(self._log_joint(fused, x), axis=1)

    def score(self, mean_loss: Any) -> Any:
        return -mean_loss

    def _filled(self, x: np.ndarray) -> np.ndarray:
        """Copy blanks from the most similar row, as filling in the mean would make a cluster."""
        donors = np.random.default_rng(self.seed).permutation(x)[:LEARNING_ROWS]
        return KNNImputer(n_neighbors=1, keep_empty_features=True).fit(donors).transform(x)

    def _log_joint(self, fused: mixtures.FusedMixture, x: np.ndarray) -> np.ndarray:
        """Return log p(cluster, the cells that a row has), (N, K)."""
        model = fused.model
        joint = np.tile(np.log(model.weights_), (len(x), 1))
        patterns, pattern_of = np.unique(~np.isnan(x), axis=0, return_inverse=True)
        for at, seen in enumerate(patterns):
            rows = pattern_of.ravel() == at
            for k in range(joint.shape[1] * seen.any()):
                root = np.linalg.cholesky(model.covariances_[k][np.ix_(seen, seen)])
                density = multivariate_normal(model.means_[k, seen], Covariance.from_cholesky(root))
                joint[rows, k] += density.logpdf(x[np.ix_(rows, seen)])
        return joint


TASKS: dict[TaskName, type[Task]] = {
    "regression": Regression,
    "classification": Classification,
    "clustering": Clustering,
}


def task_of(encoding: Encoding, max_inducing: int = 1, seed: int = 0, fine: bool = False) -> Task:
    return TASKS[encoding.task](encoding, max_inducing, seed, fine=fine)


def _loaded(blank: Any, state: Arrays) -> Any:
    if state:
        gp.load_state_dict(blank, dict(state))
    return blank.eval()
