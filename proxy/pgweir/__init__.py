"""pgweir: a PostgreSQL transaction-pooling proxy."""

__version__ = "0.1.0"
