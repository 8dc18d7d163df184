"""The files of a snapshot, as they lie in a buffer, in the spool and on a worker."""
