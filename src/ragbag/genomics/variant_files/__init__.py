"""Reads VCF, BCF, PGEN and PLINK 1 files as sites and the genotypes of their carriers."""
