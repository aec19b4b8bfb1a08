"""Triton kernels, for plain tensors on one GPU."""

from rlnn_torch.triton_kernels.scans import gae, reverse_scan
from rlnn_torch.triton_kernels.vocabulary import gradients, scores

__all__ = ["gae", "gradients", "reverse_scan", "scores"]
