"""A run as HTML, for `offramp report` and for the server's web page."""
