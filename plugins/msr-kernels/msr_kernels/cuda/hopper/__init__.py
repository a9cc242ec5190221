"""Two kernels in CUDA C++ that take the place of Triton's on Hopper cards.

They fetch while the kernel before them still runs, and tell the L2 cache what is read only once. Triton's
loops can do neither.
"""
