"""What every part of the service uses: settings, errors, logs, metrics and threads."""
