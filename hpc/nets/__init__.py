"""Backbones, each built as `Net(in_channels, out_channels, dims, **options)`, and their building blocks.

All but the MLP are copied into RealPDE submissions, and so use only torch 2.2, relative imports and Python 3.10.
"""
