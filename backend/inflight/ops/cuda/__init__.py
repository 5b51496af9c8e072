"""The ops on an NVIDIA GPU: our kernels, and cuBLASLt through torch for matrix products."""
