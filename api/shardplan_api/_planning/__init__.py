"""Planning for the service: a body becomes a stored plan or fleet, in a pool of processes."""
