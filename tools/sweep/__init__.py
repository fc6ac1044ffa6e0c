"""Compiles variants of the NVIDIA kernels ahead, and times them against each other in one run."""

MANIFEST = "sweep.json"
SHIPPED = "shipped"
