"""Clients' own metrics, averaged so that an odd report spoils no other."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torch_spahm.errors import InputError
from torch_spahm.strategies._replies import logger

Report = Mapping[str, Any]


def combine_reports(
    reports: Mapping[int, Report], weight_key: str, custom: Callable[[list[int]], Report] | None
) -> tuple[dict[str, Any], dict[int, str]]:
    """Return the nodes' combined metrics, and the faults of those left out of them.

    `custom` combines the usable nodes' reports in the user's way. By default they are averaged.
    """
    faults = _find_faults(reports, weight_key)
    usable = [node for node in reports if reports[node] and node not in faults]
    if custom is not None and usable:
        try:
            return dict(custom(usable)), faults
        except Exception:  # one client's odd report must not end the run
            logger.exception("The metrics function failed; using weighted means instead.")
    return _average([reports[node] for node in usable], weight_key), faults


def _find_faults(reports: Mapping[int, Report], weight_key: str) -> dict[int, str]:
    """Say whose reports cannot be averaged, and why. Weights may be left out by all or none."""
    faults = {}
    for node, report in reports.items():
        try:
            _check_report(report, weight_key)
        except InputError as error:
            faults[node] = str(error)
    rest = {node: report for node, report in reports.items() if node not in faults}
    if any(weight_key in report for report in rest.values()):
        missing = [node for node, report in rest.items() if weight_key not in report]
        faults |= dict.fromkeys(missing, f"expected the metric {weight_key!r} like other clients")
    return faults


def _average(reports: Sequence[Report], weight_key: str) -> dict[str, Any]:
    """Average each metric over the reports that have it, in its commonest shape."""
    columns: dict[str, dict[tuple[int, ...], list]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        weight = report.get(weight_key, 1)
        for name, value in report.items():
            if name != weight_key and weight > 0:
                columns[name][np.shape(value)].append((value, weight))
    means = {}
    for name, by_shape in sorted(columns.items()):
        commonest = max(sorted(by_shape), key=lambda shape: len(by_shape[shape]))
        values, weights = (
            np.array(side, dtype=float) for side in zip(*sorted(by_shape[commonest]), strict=True)
        )
        weights /= weights.max()
        means[name] = (weights / weights.sum() @ values).tolist()
    return means


def _check_report(report: Report, weight_key: str) -> None:
    for name, value in report.items():
        if not all(map(math.isfinite, value if isinstance(value, list) else [value])):
            raise InputError(f"expected a finite metric {name!r}, got NaN or infinity")
    weight = report.get(weight_key, 1)
    if isinstance(weight, list) or weight < 0:
        raise InputError(f"expected one number, at least 0, as the metric {weight_key!r}")
