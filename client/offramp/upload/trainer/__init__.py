"""The part of an upload that runs in the training process."""
