"""Dispatch and combine: tokens go to the ranks that hold their experts, and the results come back."""
