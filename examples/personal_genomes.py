"""From a VCF to a model that predicts a gene's expression in people whom it has not seen.

The cohort is simulated: a gene's expression is the number of intact TATAAA motifs on a person's
two haplotypes, and variants break those motifs. Needs the genomics and torch extras.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import ragbag as rb

GENES, PEOPLE, SPACING, MOTIF = 24, 60, 300, "TATAAA"
EPOCHS = 8


def simulate(folder: Path) -> np.ndarray:
    """Write ref.fa, cohort.vcf and genes.bed. Returns the expression, by gene and person."""
    rng = np.random.default_rng(0)
    bases = list(rng.choice(list("ACGT"), GENES * SPACING, p=[0.1, 0.4, 0.4, 0.1]))
    expression, records, genes = np.zeros((GENES, PEOPLE), np.float32), [], []
    for gene in range(GENES):
        start = gene * SPACING + 100
        genes.append(f"chr1\t{start}\t{start + 100}\tgene{gene}\t0\t{'+-'[gene % 2]}\n")
        # An SNV, a deletion and an insertion, each inside a motif of its own.
        for offset, ref, alt in (20, "T", "C"), (45, "TAA", "T"), (70, "T", "TGG"):
            at = start + offset
            bases[at : at + len(MOTIF)] = MOTIF
            carried = rng.random((PEOPLE, 2)) < rng.uniform(0.2, 0.8)
            expression[gene] += (~carried).sum(1)
            calls = "\t".join(f"{one:d}|{other:d}" for one, other in carried.tolist())
            records.append(f"chr1\t{at + 3}\t.\t{ref}\t{alt}\t.\t.\t.\tGT\t{calls}\n")
    columns = "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT"
    header = (
        "##fileformat=VCFv4.2\n##contig=<ID=chr1>\n"
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">\n'
        + "\t".join([columns, *(f"person{number}" for number in range(PEOPLE))])
    )
    (folder / "ref.fa").write_text(f">chr1\n{''.join(bases)}\n")
    (folder / "cohort.vcf").write_text(header + "\n" + "".join(records))
    (folder / "genes.bed").write_text("".join(genes))
    return expression


class Model(torch.nn.Module):
    """Looks for motifs on each haplotype, and adds up what it finds."""

    def __init__(self) -> None:
        super().__init__()
        self.motifs = torch.nn.Conv1d(4, 16, kernel_size=len(MOTIF))
        self.effects = torch.nn.Linear(16, 1)

    def forward(self, haplotypes: torch.Tensor) -> torch.Tensor:
        found = (self.motifs(haplotypes.flatten(0, 1)) - 0.5).relu().sum(-1)
        return self.effects(found).view(-1, 2).sum(1)


def main(folder: Path) -> tuple[float, float]:
    """Returns the error on held-out people: of guessing the mean, and of the trained model."""
    expression = simulate(folder)
    print(rb.genomics.build(folder / "cohort.vcf", folder / "ref.fa", folder / "cohort"))
    ds = rb.genomics.open(
        folder / "cohort",
        regions=folder / "genes.bed",
        length=128,
        anchor="center",
        jitter=8,
        reverse_complement=True,
        dtype="float32",
        channels="first",
        targets=expression,
    )
    train, test = rb.genomics.split(ds, samples=0.2)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def error(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(model(batch["haplotypes"]), batch["target"])

    loader = rb.Loader(train, 32, shuffle=True, to="torch")
    (held_out,) = rb.Loader(test, len(test), to="torch")
    for epoch in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            error(batch).backward()
            optimizer.step()
        print(f"epoch {epoch}: squared error on held-out people {error(held_out).item():.3f}")
    return held_out["target"].var().item(), error(held_out).item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
