"""Each release, installed from git's history, fills the servers. This tree then takes over."""
