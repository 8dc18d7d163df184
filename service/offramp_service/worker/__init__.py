"""Takes jobs from the queue, runs each in a confined process, and publishes what passed."""
