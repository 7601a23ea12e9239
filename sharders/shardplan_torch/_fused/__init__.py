"""The compiled CPU code, in Numba: the fused lookup, and the loops that check and route a batch."""
