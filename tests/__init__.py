import os

# The tensors are tiny, and waiting threads would take the cores from other processes. NumPy, on which Triton's
# interpreter runs, reads this once, as it is imported.
os.environ["OMP_NUM_THREADS"] = "1"
