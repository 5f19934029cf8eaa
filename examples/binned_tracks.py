"""Fine-tune a small Enformer-shaped model to predict BigWig tracks from a reference's DNA.

The data is simulated: two stranded tracks have a peak at each copy of a motif on their strand. A
model that was trained on an unstranded track gets a new head for them. Needs the genomics and torch
extras, and pybigtools to write the tracks.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import pybigtools
import torch
from torch import nn

import ragbag as rb

SIZE, LENGTH, BIN, CROP = 60_000, 512, 32, 64
MOTIF, ON_MINUS = "GATAAG", "CTTATC"


def simulate(folder: Path) -> None:
    """Write ref.fa, three BigWig files, and regions.bed with a fold in its fourth column."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list("ACGT"), SIZE)
    for at in rng.choice(SIZE // 8, SIZE // 100, replace=False) * 8:
        letters[at : at + len(MOTIF)] = list(rng.choice([MOTIF, ON_MINUS]))
    bases = "".join(letters)
    (folder / "ref.fa").write_text(f">chr1\n{bases}\n")
    for name, pattern in ("plus", MOTIF), ("minus", ON_MINUS), ("both", f"{MOTIF}|{ON_MINUS}"):
        peaks = (("chr1", *match.span(), 1.0) for match in re.finditer(pattern, bases))
        pybigtools.open(str(folder / f"{name}.bw"), "w").write({"chr1": SIZE}, peaks)
    starts = range(LENGTH, SIZE - 2 * LENGTH, LENGTH)
    rows = (f"chr1\t{s}\t{s + LENGTH}\t{'train' if s < 0.8 * SIZE else 'test'}\n" for s in starts)
    (folder / "regions.bed").write_text("".join(rows))


class Model(nn.Module):
    """Convolutions that pool bases into bins, attention across the bins, a crop, and a head."""

    def __init__(self, tracks: int, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, width, 7, padding=3), nn.GELU(), nn.MaxPool1d(BIN))
        self.attention = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.head = nn.Linear(width, tracks)

    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        bins = self.attention(self.stem(sequence).transpose(1, 2))
        return nn.functional.softplus(self.head(bins[:, CROP // BIN : -CROP // BIN]))


def fit(model: Model, folder: Path, tracks: rb.genomics.Tracks, epochs: int) -> float:
    """Returns the correlation of the predictions with the held-out bins."""
    ds = rb.genomics.open(
        folder / "ref.fa",
        folder / "regions.bed",
        jitter=128,
        reverse_complement=True,
        dtype="float32",
        channels="first",
        tracks={"target": tracks},
    )
    train, test = rb.genomics.split(ds, regions={"name": "test"})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = rb.Loader(train, 8, shuffle=True, to="torch")
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            predicted = model(batch["sequence"])
            nn.functional.poisson_nll_loss(predicted, batch["target"], log_input=False).backward()
            optimizer.step()
    (batch,) = rb.Loader(test, len(test), to="torch")
    with torch.no_grad():
        both = torch.stack([model(batch["sequence"]).ravel(), batch["target"].ravel()])
    return both.corrcoef()[0, 1].item()


def main(folder: Path) -> float:
    simulate(folder)
    torch.manual_seed(0)
    model = Model(tracks=1)
    unstranded = rb.genomics.Tracks([folder / "both.bw"], bin=BIN, crop=CROP)
    print(f"pretrained: held-out correlation {fit(model, folder, unstranded, epochs=12):.2f}")

    model.head = nn.Linear(model.head.in_features, 2)
    paths = [folder / "plus.bw", folder / "minus.bw"]
    stranded = rb.genomics.Tracks(paths, bin=BIN, crop=CROP, pairs=[(0, 1)])
    correlation = fit(model, folder, stranded, epochs=8)
    print(f"fine-tuned: held-out correlation {correlation:.2f}")
    return correlation


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
