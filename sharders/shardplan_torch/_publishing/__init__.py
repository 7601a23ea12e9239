"""Publishing changes: those that a user gives, and those that a trainer has made."""
