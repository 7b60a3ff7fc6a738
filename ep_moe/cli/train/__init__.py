"""`ep-moe train`: its options, and the order in which it calls ep_moe.trainer."""
