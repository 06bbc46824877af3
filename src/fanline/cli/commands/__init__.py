"""One module for each command or group that `fanline.cli.app` lists, under the same name."""
