import typer

from fanline.cli.commands.dlq import archive, change, edit, look

app = typer.Typer(
    name="dlq", help="Look at dead letters, and mend, replay or discard them.", no_args_is_help=True
)
for part in (look, change, edit, archive):
    app.add_typer(part.app)
