"""One module for each command or group that `fanline.cli.app` lists, with a Typer `app`."""
