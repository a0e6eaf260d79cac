"""A variational strategy's jitter, kept in its state dict.

Whitened parameters only mean something together with the jitter, which GPyTorch does not save,
and which it changes with the dtype.
"""

from typing import Any

import torch

BUFFER = "stored_jitter"


def store_jitter(strategy: Any, value: float) -> None:
    if not hasattr(strategy, "_given_jitter"):
        strategy._given_jitter = strategy._jitter_val
        strategy.register_load_state_dict_post_hook(_restore)
    device = strategy.inducing_points.device
    strategy.register_buffer(BUFFER, torch.tensor(value, dtype=torch.float64, device=device))
    strategy.jitter_val = value


def release_jitter(strategy: Any) -> None:
    """Go back to the jitter that the strategy had before any was stored."""
    if hasattr(strategy, BUFFER):
        delattr(strategy, BUFFER)
        strategy.jitter_val = strategy._given_jitter


def _restore(strategy: Any, _incompatible_keys: Any) -> None:
    if hasattr(strategy, BUFFER):
        strategy.jitter_val = float(getattr(strategy, BUFFER))
