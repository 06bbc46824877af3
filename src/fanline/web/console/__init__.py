"""The web console: static files, which call the admin API from the browser."""
