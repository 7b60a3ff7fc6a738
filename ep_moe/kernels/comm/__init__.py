"""The kernels of a dispatch: they write tokens into boxes, and sum the results that come back.

T tokens, K experts a token, H hidden size, N rows in a box. Nothing here checks arguments or records gradients.
"""
