"""The Engine's weights beside a trainer's: sharing them, and updating them in place, so that CUDA graphs stay valid."""
