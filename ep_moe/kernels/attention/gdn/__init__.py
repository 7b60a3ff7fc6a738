"""Gated DeltaNet: KDA's delta rule with one decay for each head, and with key heads that several value heads share."""
