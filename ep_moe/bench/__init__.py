"""What `ep-moe bench` runs. Every result is checked before it is timed.

A floor is the time that the card's memory bandwidth or cuBLAS's rate would allow. A peer is another library.
"""
