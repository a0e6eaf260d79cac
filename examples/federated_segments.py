"""Four sites segment a picture each, and `fuse` tells which regions are the same kind of thing.

The pictures come with scikit-image: a cup of coffee by Rachel Michetti (CC0), and NASA's portrait
of Eileen Collins (public domain). Two sites see each scene in different crops, one mirrored.

Run: python federated_segments.py --out DIR
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, segmentation

from torch_spahm import fuse
from torch_spahm.families import DirichletMultinomial
from torch_spahm.segments import describe, segment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
out = parser.parse_args().out

coffee, astronaut = data.coffee(), data.astronaut()
pictures = [
    coffee[:360, :480],
    coffee[40:, :119:-1],
    astronaut[:400, :440],
    astronaut[:460, :39:-1],
]

# At each site: find the segments, and describe each by histograms of its colour and texture.
labels = [segment(picture) for picture in pictures]
atoms = [describe(picture, own) for picture, own in zip(pictures, labels, strict=True)]

# At the server, which sees only the histograms: match the segments. Fewer draws match loosely.
fusion = fuse(atoms, family=DirichletMultinomial(draws=500))
shared = np.flatnonzero(fusion.counts > 1)
print(
    f"{sum(map(len, atoms))} segments are of {len(fusion.counts)} kinds; {len(shared)} are shared."
)

# Back at each site: its assignments turn each pixel's segment into a kind that all sites agree on.
kinds = [own.numpy()[pixels] for own, pixels in zip(fusion.assignments, labels, strict=True)]

colours = [colour for colour in plt.cm.tab20.colors + plt.cm.tab20b.colors if np.ptp(colour) > 0]
palette = np.full((len(fusion.counts), 3), 1.0)
palette[shared] = np.resize(colours, (len(shared), 3))
figure, grid = plt.subplots(
    2, 4, figsize=(11, 5.4), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
for site, (above, below) in enumerate(grid.T):
    above.imshow(segmentation.mark_boundaries(pictures[site], labels[site], mode="thick"))
    above.set_title(f"Site {site + 1}: {len(atoms[site])} segments")
    below.imshow(segmentation.mark_boundaries(palette[kinds[site]], labels[site], (0, 0, 0)))
figure.supxlabel("Regions of one kind have one colour. White ones are found at one site only.")
out.mkdir(parents=True, exist_ok=True)
figure.savefig(out / "federated_segments.png", dpi=80)
