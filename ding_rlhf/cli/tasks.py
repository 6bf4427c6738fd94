import click


@click.command()
def init() -> None:
    raise click.ClickException("This command is not built yet.")


@click.command()
def tasks() -> None:
    raise click.ClickException("This command is not built yet.")
