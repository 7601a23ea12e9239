"""The store's tables."""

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
claims = sql.Table(
    "shardplan_claims",
    metadata,
    sql.Column("key", sql.String(64), primary_key=True),
    sql.Column("replica", sql.String(32), nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False),
)
# A store of the first release gets this table when it is opened, and its rows when it is listed.
descriptions = sql.Table(
    "shardplan_descriptions",
    metadata,
    sql.Column("plan_id", sql.ForeignKey(plans.c.id, ondelete="CASCADE"), primary_key=True),
    sql.Column("fields", sql.JSON, nullable=False),
    sql.Column("words", sql.Text, nullable=False),
)
