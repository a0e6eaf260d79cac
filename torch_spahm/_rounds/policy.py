"""A site's own rules for what may leave it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from torch_spahm._atomic import PathLike
from torch_spahm._checks import require_count
from torch_spahm.errors import InputError, PolicyError

_NUMBERS = ("max_parameters_per_row", "max_features_per_row")
_SETTINGS = (
    "min_rows",
    "columns",
    "group_column",
    "identity",
    "peers",
    "record",
    "masks",
    "epsilon",
    "delta",
    "honest_share",
    "ledger",
    *_NUMBERS,
)


@dataclass(frozen=True)
class Policy:
    """What a site lets out, whatever the server asks. Every client takes one as ``policy=``.

    A client without one takes its node's config, where each of these names has hyphens, or else
    the defaults. Those are DataSHIELD's floors.

    Attributes:
        min_rows: The fewest rows behind anything that is sent unmasked: a point, cluster, state,
            category or word. It counts people where they are known, and documents for words.
        columns: The only columns of a data frame or table that may be used. By default, all.
        epsilon: With `delta`, the site's whole budget of differential privacy. A site that has one
            answers only sums that it adds noise to, until the budget is spent.
        delta: Each answer's ε and δ are added to those before.
        honest_share: The share of a total's sites whose noise alone is to give the guarantee,
            if they all set it.
        ledger: A file that keeps what has been spent between runs. A deployment needs one.
        max_parameters_per_row: The most points, components or states, for each row, in a model
            that is sent unmasked.
        max_features_per_row: The most features, such as inducing points, that a total may have for
            each row behind it. With one for each row, the targets could be solved for.
        group_column: The column of a table that tells people apart. It is never used or sent.
        masks: Whether sums must be masked.
        identity: This site's Ed25519 private key, in a file as ``ssh-keygen`` writes it.
        peers: A file of the sites' public keys, one a line. Sums are then masked with them alone.
        record: A text file to which a list of all that the site sends is added.
    """

    min_rows: int = 3
    columns: Collection[str] | None = None
    epsilon: float | None = None
    delta: float = 1e-6
    _: KW_ONLY
    honest_share: float = 2 / 3
    ledger: PathLike | None = None
    max_parameters_per_row: float = 1 / 3
    max_features_per_row: float = 1 / 2
    group_column: str | None = None
    masks: bool = True
    identity: PathLike | None = None
    peers: PathLike | None = None
    record: PathLike | None = None

    def __post_init__(self) -> None:
        require_count(self.min_rows, "min_rows")
        for name in _NUMBERS:
            if not (isinstance(value := getattr(self, name), Real) and float(value) > 0):
                raise InputError(f"{name}: expected a positive number, got {value!r}.")
        require_budget(1 if self.epsilon is None else self.epsilon, self.delta)
        if not (isinstance(self.honest_share, Real) and 0 < float(self.honest_share) <= 1):
            raise InputError(
                f"honest_share: expected over 0 and up to 1, got {self.honest_share!r}."
            )
        if self.columns is not None:
            listed = [self.columns] if isinstance(self.columns, str) else self.columns
            object.__setattr__(self, "columns", tuple(map(str, listed)))
        if self.peers is not None and not (self.identity and self.masks):
            raise InputError("peers: expected masks, and this site's own key as identity.")

    @classmethod
    def open(cls) -> Self:
        """Send whatever is asked, unmasked. It is for public data, or rows all in one place."""
        return cls(1, max_parameters_per_row=math.inf, max_features_per_row=math.inf, masks=False)

    @classmethod
    def _of_node(cls, config: Mapping[str, Any]) -> Self:
        if config.get("policy", "default") not in ("default", "open"):
            raise InputError(f"policy: expected 'default' or 'open', got {config['policy']!r}.")
        spelled = {key.replace("-", "_"): value for key, value in config.items()}
        given = {name: spelled[name] for name in _SETTINGS if name in spelled}
        if "columns" in given:
            given["columns"] = [name.strip() for name in str(given["columns"]).split(",")]
        return cls(**(vars(cls.open()) if config.get("policy") == "open" else {}) | given)

    def _refusal(self, rule: str, problem: str) -> PolicyError:
        """Return the error that tells the operator what went wrong, and the server the rule."""
        return PolicyError(
            f"{problem} That breaks this site's rule {rule}={getattr(self, rule)!r}. Change it "
            f"with policy=Policy({rule}=...), or {_hyphens(rule)} in the node's config. "
            "Policy.open() lifts every rule.",
            rule,
        )

    def _require_offered(self, names: Collection[str] | None) -> None:
        if self.group_column in (names or ()):
            raise self._refusal("group_column", "The server would get the column of people.")
        if self.columns is not None and (others := sorted({*(names or ())} - {*self.columns})):
            raise self._refusal("columns", f"The server would get the columns {others}.")

    def _most_parameters(self, rows: float) -> float:
        return rows * self.max_parameters_per_row + 1e-9  # a third of three rows is one

    def _sample(self, count: int, most: int, least_share: float) -> np.ndarray | slice:
        """Choose at least `most` of `count` rows, and the same ones every time.

        A guarded site reads all its rows, or a half of them, or a half of those, and so on. So two
        samples differ by no fewer rows than the smallest that it would have read.
        """
        if self.min_rows > 1:
            least, most = max(most, self.min_rows, least_share * count), count
            while most // 2 >= least:
                most //= 2
        return np.random.default_rng(0).permutation(count)[:most] if most < count else slice(None)


def require_budget(epsilon: Any, delta: Any) -> None:
    for name, value, most in (("epsilon", epsilon, math.inf), ("delta", delta, 1)):
        if not (isinstance(value, Real) and 0 < float(value) < most):
            raise InputError(f"{name}: expected a number between 0 and {most}, got {value!r}.")


def checked(policy: Policy | None) -> Policy | None:
    if not isinstance(policy, Policy | None):
        raise InputError(f"policy: expected a Policy, such as Policy.open(); got {policy!r}.")
    return policy


def number_people(groups: Any, count: int) -> np.ndarray:
    """Give each of `count` rows its person's number, (N,). Without `groups`, a row is a person."""
    if groups is None:
        return np.arange(count)
    if (labels := np.asarray(groups)).shape != (count,):
        raise InputError(f"groups: expected one for each of {count} rows, got {labels.shape}.")
    return np.unique(labels.astype(str), return_inverse=True)[1]


def count_people(people: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Count the people, (size,), among the rows with each label. Both are (N,) integers."""
    return np.bincount(np.unique(people * size + labels) % size, minlength=size)


def _hyphens(name: str) -> str:
    return name.replace("_", "-")
