"""Planning for the service: a request's body becomes a stored plan, in a pool of processes."""
