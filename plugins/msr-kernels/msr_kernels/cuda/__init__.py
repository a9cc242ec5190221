"""The kernels for a GPU. None waits for the device, so graphs can capture them.

No kernel's result for a token depends on the other tokens of its pass, or on how many there are.
"""
