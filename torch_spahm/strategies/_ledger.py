"""All that the server remembers between rounds, and its checkpoint file."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from torch_spahm._storage import read_tensors, write_tensors
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import FormatError
from torch_spahm.strategies._uploads import Upload

_KIND = "checkpoint"
_VERSION = 1

Owner = str | int
"""A client's own id if it gave one, or else its node id."""


@dataclass(frozen=True)
class Ledger:
    """The server's memory after a round.

    Attributes:
        server_round: The last round that was played.
        state: The aggregator's state.
        uploads: Each client's latest sound upload to a match, with its assignment.
        atom_ids: (L,) int64, the lasting identity of each fused atom.
        next_id: The first identity that no atom has ever had.
    """

    server_round: int = 0
    state: Arrays = field(default_factory=dict)
    uploads: dict[Owner, Upload] = field(default_factory=dict)
    atom_ids: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    next_id: int = 0

    def save(self, path: Path, aggregator: str) -> None:
        tensors = {f"state/{name}": value for name, value in self.state.items()}
        tensors["server/atom_ids"] = self.atom_ids
        entries = []
        for index, (owner, upload) in enumerate(self.uploads.items()):
            assert upload.assignment is not None
            tensors[f"assignment/{index}"] = upload.assignment
            tensors |= {f"upload-{index}/{name}": value for name, value in upload.arrays.items()}
            entries.append(
                {
                    "owner": owner,
                    "round": upload.server_round,
                    "digest": upload.digest,
                    "size": upload.size,
                }
            )
        fields = {
            "aggregator": aggregator,
            "round": self.server_round,
            "next_id": self.next_id,
            "uploads": entries,
        }
        write_tensors(path, _KIND, _VERSION, tensors, fields)

    @classmethod
    def load(cls, path: Path, aggregator: str) -> "Ledger":
        _, tensors, fields = read_tensors(path, _KIND, _VERSION)
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = value
        try:
            written_by = fields["aggregator"]
            uploads = {
                entry["owner"]: Upload(
                    groups[f"upload-{index}"],
                    entry["round"],
                    entry["owner"] if isinstance(entry["owner"], str) else None,
                    entry["digest"],
                    entry["size"],
                    groups["assignment"][str(index)],
                )
                for index, entry in enumerate(fields["uploads"])
            }
            atom_ids = groups["server"]["atom_ids"]
            ledger = cls(fields["round"], groups["state"], uploads, atom_ids, fields["next_id"])
        except (KeyError, TypeError) as error:
            raise FormatError(f"{path} is damaged: it lacks part of a checkpoint.") from error
        if written_by != aggregator:
            raise FormatError(
                f"{path}: expected a checkpoint of {aggregator}, got one of {written_by}. "
                "Give each federation its own checkpoint_dir."
            )
        return ledger
