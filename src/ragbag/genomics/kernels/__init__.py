"""The hot loops: settle overlaps, decode blocks, assemble haplotypes and encode them."""
