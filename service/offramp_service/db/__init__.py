"""The database: transactions, tables, the queue, and a job's stored record."""
