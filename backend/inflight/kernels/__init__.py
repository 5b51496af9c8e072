"""CUDA sources, and the means to compile and launch them."""
