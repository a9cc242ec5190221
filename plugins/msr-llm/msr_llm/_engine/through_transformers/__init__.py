"""Runs any causal language model that transformers knows, in its own code."""

import os

# Where the package `kernels` is installed, a few models would download code from the hub. transformers reads
# this when its models are first imported, which the modules here do.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
