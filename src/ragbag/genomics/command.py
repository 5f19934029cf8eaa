"""`ragbag genomics`. The work is imported only when a command runs."""

from pathlib import Path
from typing import Annotated

import typer

from ragbag import genomics

app = typer.Typer(help="Store a cohort's variants, to read personal genomes.", no_args_is_help=True)


@app.command()
def build(
    variants: Annotated[list[Path], typer.Argument(help="VCF, BCF, PGEN or PLINK 1 .bed files.")],
    reference: Annotated[Path, typer.Argument(help="FASTA, plain or compressed.")],
    store: Annotated[Path, typer.Argument(help="The folder to make.")],
    samples: Annotated[
        Path | None, typer.Option(help="A file that names the samples to keep, one a line.")
    ] = None,
    regions: Annotated[
        Path | None, typer.Option(help="A BED file: keep only the variants that its regions need.")
    ] = None,
    min_af: Annotated[float, typer.Option(help="Leave out alleles rarer than this.")] = 0,
    unphased: Annotated[
        str, typer.Option(help="For unphased calls: error, as_written or random.")
    ] = "error",
    seed: Annotated[int, typer.Option(help="Seeds --unphased random.")] = 0,
    symbolic: Annotated[
        str, typer.Option(help="For alleles with no sequence, such as <INS>: error or skip.")
    ] = "error",
    pass_only: Annotated[
        bool, typer.Option("--pass-only", help="Drop the records that fail a FILTER.")
    ] = False,
    workers: Annotated[
        str | None, typer.Option(help="Processes (default: one a CPU), or ray for a Ray cluster.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a store.")] = False,
) -> None:
    """Make a store, and report every call that was skipped or guessed. Run again to resume."""
    report = genomics.build(
        variants,
        reference,
        store,
        samples=samples,
        regions=regions,
        min_af=min_af,
        unphased=unphased.replace("-", "_"),
        seed=seed,
        symbolic=symbolic,
        pass_only=pass_only,
        workers=int(workers) if workers and workers.isdecimal() else workers,
        overwrite=overwrite,
    )
    print(report)


@app.command()
def report(store: Annotated[Path, typer.Argument(help="A store's folder.")]) -> None:
    """Show again what a store's build reported."""
    from ragbag.genomics.store.cohort import Store

    print(Store(store).report)
