"""From VCF records to the calls that a store holds."""
