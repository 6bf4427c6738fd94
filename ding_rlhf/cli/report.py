import click


@click.command()
def report() -> None:
    raise click.ClickException("This command is not built yet.")
