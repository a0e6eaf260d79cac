"""What the clients' uploads must have in common, beyond the structure of their prior."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.factors import median
from torch_spahm.gp._result.fused import ABOUT


def common_description(uploads: Sequence[Arrays], reads_rows: bool) -> dict[str, Tensor]:
    """Return what the fused GP keeps of the uploads, or name a client that differs from most."""
    shown = [j for j, upload in enumerate(uploads) if reads_rows and len(upload["atoms"])]
    known = {j: str("known_noise" in uploads[j]) for j in shown}
    for client, _, _ in _odd_ones(known):
        raise InputError(
            f"Client {client}: expected a FixedNoiseGaussianLikelihood at every client or at none. "
            "Give each row a noise, or use mode='posterior'."
        )
    for key in sorted({key for upload in uploads for key in upload if key.startswith("fixed/")}):
        _require_equal({j: upload[key] for j, upload in enumerate(uploads) if key in upload}, key)
    kept = {*ABOUT} - {"privacy", "row_noise"}  # one site's say nothing of the others' rows
    return {name: upload[name] for upload in uploads for name in kept if name in upload}


def _odd_ones(values: dict[int, str]) -> Iterator[tuple[int, str, str]]:
    for usual, _ in Counter(values.values()).most_common(1):
        yield from ((client, usual, got) for client, got in values.items() if got != usual)


def _require_equal(values: dict[int, Tensor], key: str) -> None:
    shape = Counter(value.shape for value in values.values()).most_common(1)[0][0]
    usual = median(torch.stack([value for value in values.values() if value.shape == shape]))
    for client, value in values.items():
        if value.shape != shape or not torch.allclose(value, usual, rtol=1e-5, atol=1e-7):
            raise InputError(
                f"Client {client}: {key.rpartition('/')[2]} differs between the clients, and with "
                "it what the latent function means. Give it one value at every client and keep "
                "that fixed in training, or take that module out. gp.ScalingAggregator agrees on "
                "a scaling of the inputs."
            )
