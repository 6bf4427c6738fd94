"""The `serve-reward` command."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import click

log = logging.getLogger(__name__)


@click.command("serve-reward")
@click.argument("model")
@click.option("--label", help="Score this label's probability.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--api-key-env", metavar="NAME", help="Ask clients for the key in this environment variable.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="Past this, a prompt loses its start.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16"]), default="auto", help="As in training.")
@click.option("--trust-remote-code", is_flag=True, help="Run the model's own code, if it brings any.")
def serve_reward(model: str, label: str | None, host: str, port: int, api_key_env: str | None, **options: Any) -> None:
    """Serve a reward model, for `reward: [{url: ...}]`."""
    # Late imports: other commands need no HTTP, and a busy port is reported before torch loads.
    from ding_rlhf.net.endpoints import is_loopback, read_key
    from ding_rlhf.reward_model.server import RewardServer

    key = read_key(api_key_env) if api_key_env else None
    with RewardServer(host, port, key) as server:
        from ding_rlhf.reward_model import LanguageRewardModel

        if not key and not is_loopback(host):
            log.warning("Anyone who can reach %s may use it. --api-key-env makes it ask for a key.", server.url)
        scorer = LanguageRewardModel(model, int(label) if label and label.isdecimal() else label, **options)
        click.echo(f"Serving {scorer.name} at {server.url}")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve(scorer)
