"""Tensors that stay in pieces on their ranks, and meshes to lay them out on."""
