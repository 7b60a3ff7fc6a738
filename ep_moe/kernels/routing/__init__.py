"""Top-k, the sort of pairs by expert, and the moves of rows between token order and sorted order."""
