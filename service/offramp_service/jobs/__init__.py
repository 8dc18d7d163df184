"""A job's life in the database, from its submission to its final state.

Most functions here take a transaction and do one thing in it. Only the janitor touches the storage.
"""
