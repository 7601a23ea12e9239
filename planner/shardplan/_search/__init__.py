"""The search for the placement with the least latency. `solve.py` runs its steps.

Every limit here is on work and never on time, and no step uses an operation whose result varies
between processors, so that one request always gives one plan.
"""
