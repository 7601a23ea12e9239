"""From a request's body to a stored plan, in a pool of processes."""
