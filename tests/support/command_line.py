import typer

from fanline.cli.app import app


def loaded_commands():
    """The `fanline` group with every command loaded, for a test that reads their options."""
    group = typer.main.get_command(app)
    for name in list(group.commands):
        group.load(name)
    return group
