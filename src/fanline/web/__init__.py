"""The HTTP service: the post service, the admin API and the console, behind one guard."""
