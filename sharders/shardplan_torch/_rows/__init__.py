"""The row format: quantizing rows, and checking those that a user gives."""
