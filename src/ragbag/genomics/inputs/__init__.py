"""What users give: options, names, BED and FASTA files."""
