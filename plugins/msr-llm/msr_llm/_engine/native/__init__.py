"""The fused step for CPUs. Its modules import only where the C extension `msr_kernels.cpu` was built."""
