"""Replanning: a placement near the best that copies the fewest bytes from an earlier one."""
