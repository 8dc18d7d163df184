"""Jobs and runs in the database: their states, their queue, and what they hold in storage.

Most functions here take a transaction and do one thing in it. Nothing but the janitor touches
the storage.
"""
