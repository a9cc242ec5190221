"""The back end for a GPU: a model's passes as launches of msr-kernels, held in CUDA graphs."""
