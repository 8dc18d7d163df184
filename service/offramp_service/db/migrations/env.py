"""Alembic's entry point. `Database.migrate` runs it inside a transaction of its own."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
