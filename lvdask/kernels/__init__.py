"""Compiling one kernel source for the CPU and for GPUs, and the primitives that kernels call."""
