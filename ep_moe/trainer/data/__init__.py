"""From the user's files to batches: documents, then encoding, corpus and packing."""
