"""The large 16-bit grouped GEMMs on Hopper, in Gluon: loading warps, and two or three warpgroups that multiply."""
