"""The ways in which rows can travel between ranks, and the choice among them."""
