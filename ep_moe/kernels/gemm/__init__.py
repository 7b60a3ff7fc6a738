"""Grouped GEMMs over rows sorted by expert: expert e owns rows offsets[e] to offsets[e + 1].

Nothing here checks arguments or records gradients. Rows that no expert owns are neither read nor written.
"""
