"""The fused int8 step for CPUs. Its modules import only where the C extension `_step` was built."""
