import click


@click.command()
def rollout() -> None:
    raise click.ClickException("This command is not built yet.")
