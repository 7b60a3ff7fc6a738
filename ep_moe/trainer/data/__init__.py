"""From the user's sources to batches: sources, then documents, records, encoding, corpus, packing and mixing."""
