"""The slower back end, for any causal language model that transformers knows."""
