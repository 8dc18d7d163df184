"""The export service: API, queue, storage, workers and the pipeline that they run."""
