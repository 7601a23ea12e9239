"""The store of plans, in SQLite or PostgreSQL."""
