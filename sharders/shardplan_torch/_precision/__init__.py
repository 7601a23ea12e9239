"""Choosing each table's data type for a budget of drift or of bytes."""
