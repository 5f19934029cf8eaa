"""Score variants by how much they change a model's prediction, and write the scores to a file.

The model here only counts a motif on both strands; put a trained one in its place. Needs the
genomics and torch extras.
"""

import tempfile
from pathlib import Path

import torch

import ragbag as rb

MOTIF = "GATAAG"
BASES = "CCCCCCCCCC" + MOTIF + "CCCCCCCCCCGATCAGCCCCCCCCCCCTTATCCCCCCCCCCC"
SITES = """##fileformat=VCFv4.2
#CHROM POS ID REF ALT QUAL FILTER INFO
chr1 5 harmless C A,CTT . . .
chr1 12 deletes ATA A . . .
chr1 30 creates C A . . .
chr1 45 breaks_minus T G . . .
""".replace(" ", "\t")


def predict(windows: torch.Tensor) -> torch.Tensor:
    """From `(batch, 4, length)` to the number of copies of the motif in each window."""
    motif = torch.eye(4)[:, ["ACGT".index(base) for base in MOTIF]]
    both_strands = torch.stack([motif, motif.flip(0, 1)])
    return (torch.nn.functional.conv1d(windows, both_strands) == len(MOTIF)).sum((1, 2))


def main(folder: Path) -> list[tuple[str, int]]:
    (folder / "ref.fa").write_text(f">chr1\n{BASES}\n")
    (folder / "sites.vcf").write_text(SITES)
    ds = rb.genomics.variants(
        folder / "ref.fa", folder / "sites.vcf", length=16, dtype="float32", channels="first"
    )
    with rb.Writer(folder / "scores.arrow") as scores:
        for batch in rb.Loader(ds, 256, to="torch"):
            change = predict(batch["alt"]) - predict(batch["ref"])
            scores.extend({"id": batch["id"], "position": batch["position"], "change": change})
    found = [(each["id"], int(each["change"])) for each in rb.open(folder / "scores.arrow")]
    for name, change in found:
        print(f"{name}: {change:+d}")
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
