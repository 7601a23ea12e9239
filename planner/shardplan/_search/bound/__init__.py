"""The lower bound on the latency: a Lagrangian relaxation, tightened by branching."""
