"""The lightning indexer, which picks the keys of sparse attention. A pool is P consecutive tokens under one key."""
