"""The store of plans and fleets, in SQLite or PostgreSQL."""
