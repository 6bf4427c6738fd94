"""What a user's middleware needs is read from its code, and not from the libraries that it calls."""

import functools

import pytest

from ding_rlhf.config.user_middleware import words_in_code
from ding_rlhf.user_code import load_object


@pytest.mark.parametrize(("folder", "is_followed"), [("own", True), ("site-packages", False), ("dist-packages", False)])
def test_a_helper_is_followed_unless_it_is_installed(folder, is_followed, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "helpers.py").write_text("def helper(model):\n    return model.critic\n")
    helper = load_object(f"{tmp_path / folder / 'helpers.py'}:helper")
    assert ("critic" in words_in_code(lambda ctx: helper(ctx))) == is_followed


def test_partials_and_methods_lead_to_their_code():
    class Step:
        def __call__(self, ctx):
            return self.read(ctx)

        @staticmethod
        def read(ctx):
            return ctx.critic

    for step in (Step, Step(), Step().__call__, functools.partial(Step.read)):
        assert "critic" in words_in_code(step)
