"""One module per command or group, each with an `app`.

A command imports what it needs when it runs, which keeps `fanline --help` quick.
"""
