"""What the sites could have by pooling their rows: the same model, and two plain ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV

from torch_spahm._column_moments import Moments
from torch_spahm.tables._site import Rows
from torch_spahm.tables._tasks import Task


def score_controls(
    task: Task, training: Sequence[Rows], held_out: Sequence[Rows]
) -> dict[str, list[Moments]]:
    """Return each control's losses at each site."""
    pooled, held = (Rows(*map(np.concatenate, zip(*r, strict=True))) for r in (training, held_out))
    task = replace(task, sites=len(training))
    losses = {"pooled": task.losses(task.alone(task.train(*pooled), *pooled), *held)}
    if task.encoding.task == "regression":
        trees = HistGradientBoostingRegressor(
            max_iter=500, early_stopping=len(pooled.x) >= 20, random_state=task.seed
        )
        for name, model in {"linear": RidgeCV(), "trees": trees}.items():
            losses[name] = (model.fit(*pooled).predict(held.x) - held.y) ** 2
    elif task.encoding.task == "classification":
        # Its early stopping sets rows of every class aside.
        may_stop = np.unique(pooled.y, return_counts=True)[1].min() >= 10
        trees = HistGradientBoostingClassifier(
            early_stopping=bool(may_stop), random_state=task.seed
        )
        for name, model in {"linear": LogisticRegression(max_iter=1000), "trees": trees}.items():
            losses[name] = (model.fit(*pooled).predict(held.x) != held.y).astype(np.float64)
    ends = np.cumsum([len(rows.x) for rows in held_out])[:-1]
    return {name: [*map(Moments.of, np.split(own, ends))] for name, own in losses.items()}
