"""The store's tables.

A store gets those that it lacks when it is opened. A new table therefore needs no new version, and
replicas that do not know it go on working.
"""

import sqlalchemy as sql

SCHEMA_VERSION = 1

metadata = sql.MetaData()
schema = sql.Table(
    "shardplan_schema", metadata, sql.Column("version", sql.Integer, primary_key=True)
)
plans = sql.Table(
    "shardplan_plans",
    metadata,
    # SQLite numbers rows by itself only for a key that is spelt INTEGER.
    sql.Column("serial", sql.BigInteger().with_variant(sql.Integer, "sqlite"), primary_key=True),
    sql.Column("id", sql.String(64), nullable=False, unique=True),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("tables", sql.Integer, nullable=False),
    sql.Column("ranks", sql.Integer, nullable=False),
    sql.Column("latency_us", sql.Double, nullable=False),
    sql.Column("json_gzip", sql.LargeBinary, nullable=False),
)
answers = sql.Table(
    "shardplan_answers",
    metadata,
    sql.Column("key", sql.String(64), primary_key=True),
    sql.Column("plan_id", sql.ForeignKey(plans.c.id, ondelete="CASCADE"), nullable=False),
)
fleets = sql.Table(
    "shardplan_fleets",
    metadata,
    sql.Column("id", sql.String(64), primary_key=True),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("plan_id", sql.ForeignKey(plans.c.id, ondelete="CASCADE"), nullable=False),
    sql.Column("json_gzip", sql.LargeBinary, nullable=False),
)
fleet_answers = sql.Table(
    "shardplan_fleet_answers",
    metadata,
    sql.Column("key", sql.String(64), primary_key=True),
    sql.Column("fleet_id", sql.ForeignKey(fleets.c.id, ondelete="CASCADE"), nullable=False),
)
claims = sql.Table(
    "shardplan_claims",
    metadata,
    sql.Column("key", sql.String(64), primary_key=True),
    sql.Column("replica", sql.String(32), nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False),
)
# A plan that has no row here gets one when the plans are listed.
descriptions = sql.Table(
    "shardplan_descriptions",
    metadata,
    sql.Column("plan_id", sql.ForeignKey(plans.c.id, ondelete="CASCADE"), primary_key=True),
    sql.Column("fields", sql.JSON, nullable=False),
    sql.Column("words", sql.Text, nullable=False),
)
