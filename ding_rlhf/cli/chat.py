import click


@click.command()
def chat() -> None:
    raise click.ClickException("This command is not built yet.")
