"""What both ends of an upload use to move gigabytes cheaply."""
