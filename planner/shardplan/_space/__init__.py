"""The search space: what a request allows where, and the solver's programs over it."""
