"""`torch-spahm fuse`"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import torch_spahm
from torch_spahm._atomic import atomic_path
from torch_spahm.cli._csv import write_csv
from torch_spahm.cli._options import Decimal, Header
from torch_spahm.cli._terminal import complain, print_table, printable, progress_bars, say
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import prepare_folder, track

if TYPE_CHECKING:
    from torch_spahm.families import Family

_OUTPUTS = ("atoms.csv", "assignments.csv", "fusion.safetensors", "sharing.png")

FamilyName = Literal[
    "gaussian",
    "normal-inverse-wishart",
    "von-mises-fisher",
    "dirichlet-multinomial",
    "gamma-poisson",
    "binary-features",
]


def fuse(
    files: Annotated[
        list[Path],
        Argument(help="One a client, with one atom a row: text, npy, pt, mat, JSON and more."),
    ],
    family: Annotated[
        FamilyName, Option(case_sensitive=False, help="What kind of values the atoms hold.")
    ] = "gaussian",
    noise: Annotated[
        float | None,
        Option(metavar="SD", min=1e-60, max=1e60, help="Gaussian: copies' sd. Learned if unset."),
    ] = None,
    isotropic: Annotated[
        bool, Option("--isotropic", help="Gaussian: all columns share their variances.")
    ] = False,
    weighted: Annotated[
        bool, Option("--weighted", help="Gaussian: the last column is each atom's weight.")
    ] = False,
    key: Annotated[
        str | None, Option(metavar="NAME", help="The array to take from files that hold several.")
    ] = None,
    header: Header = None,
    index: Annotated[
        bool | None, Option("--index/--no-index", help="Whether the first column labels the rows.")
    ] = None,
    decimal: Decimal = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seeds the search.")] = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")] = Path(
        "results/fuse"
    ),
) -> None:
    """Fuse parameter sets from any tool: write the global atoms and who shares which."""
    likelihood = _family(family, noise, isotropic, weighted)
    outputs = [out / name for name in _OUTPUTS]
    _check_distinct(files, outputs)

    from torch_spahm.datasets._parameters import read_parameter_sets
    from torch_spahm.plots import plot_sharing

    with progress_bars() as progress:
        reading = track(files, "Reading", progress)
        local_atoms, columns = read_parameter_sets(
            reading, key=key, header=header, index=index, decimal=decimal
        )
        if not any(map(len, local_atoms)):
            raise InputError("Expected at least one atom, but every file is empty.")
        for path, atoms in zip(files, local_atoms, strict=True):
            if len(atoms) == 0:
                complain(f"Warning: {path} holds no atoms.")
        prepare_folder(out)
        progress.add_task("Matching", total=None)
        try:
            fusion = torch_spahm.fuse(local_atoms, family=likelihood, seed=seed)
        except InputError as error:
            raise InputError(_naming_files(str(error), files)) from None

    names, width = [printable(path) for path in files], fusion.atoms.shape[1]
    columns = columns or [f"x{column}" for column in range(width)]
    write_csv(outputs[0], columns[:width], fusion.atoms.tolist())
    held = list(zip(names, fusion.assignments, strict=True))
    rows = ([name, *pair] for name, own in held for pair in enumerate(own.tolist()))
    write_csv(outputs[1], ["client", "row", "atom"], rows)
    fusion.save(outputs[2])
    with atomic_path(outputs[3]) as scratch:
        plot_sharing(fusion, names).savefig(scratch)

    print_table(
        f"Local atoms: {sum(map(len, local_atoms)):,}. Global atoms: {len(fusion.atoms):,}.",
        ["client", "atoms", "shared"],
        ([name, len(own), int((fusion.counts[own] > 1).sum())] for name, own in held),
    )
    say()
    if family == "gaussian" and noise is None and len(files) > 1 and fusion.counts.max() == 1:
        say("Nothing is clearly shared. If you know how far copies scatter, give --noise.")
    say(f"Wrote {', '.join(map(str, outputs))}")


def _family(name: str, noise: float | None, isotropic: bool, weighted: bool) -> "Family":
    from torch_spahm import families

    if name == "gaussian":
        variance = None if noise is None else noise**2
        return families.Gaussian(noise_variance=variance, isotropic=isotropic, weighted=weighted)
    if noise is not None or isotropic or weighted:
        raise InputError("--noise, --isotropic and --weighted go with --family gaussian.")
    return getattr(families, name.title().replace("-", ""))()


def _check_distinct(files: Sequence[Path], outputs: Sequence[Path]) -> None:
    seen, written = set(), {path.resolve() for path in outputs}
    for path in files:
        if (real := path.resolve()) in written:
            raise InputError(f"The results would overwrite {path}. Choose another --out.")
        if real in seen:
            raise InputError(f"{path} is given twice. Each file is one client.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. List its files, as in {path / '*.csv'}.")
        seen.add(real)


def _naming_files(message: str, files: Sequence[Path]) -> str:
    message = re.sub(r"^(Client \d+, row \d+(?:, column \d+)?)", r"\1 (counting from 0)", message)
    return re.sub(r"\b[Cc]lient (\d+)", lambda found: str(files[int(found[1])]), message)
