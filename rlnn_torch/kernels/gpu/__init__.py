"""Triton kernels, for plain tensors on one GPU."""

from rlnn_torch.kernels.gpu.scans import gae, reverse_scan
from rlnn_torch.kernels.gpu.vocabulary import gradients, scored_block, scores

__all__ = ["gae", "gradients", "reverse_scan", "scored_block", "scores"]
