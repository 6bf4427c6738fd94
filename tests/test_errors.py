"""A service that the user's own code calls is down: a retry may succeed, so that is no fault of the input."""

import pytest

from ding_rlhf.bonus import PPOF
from ding_rlhf.errors import RunError, explain_failure

CODE = """
def score(response):
    raise {error}


class Game:
    def step(self, action):
        raise {error}
"""


@pytest.mark.parametrize("user", [{"reward": [{"function": "mine.py:score"}]}, {"env": {"use": "mine.py:Game"}}])
@pytest.mark.parametrize(("error", "code"), [("ConnectionRefusedError('no')", 75), ("KeyError('ConnectionError')", 2)])
def test_the_exit_code_says_whether_to_retry(user, error, code, config, tmp_path):
    (tmp_path / "mine.py").write_text(CODE.format(error=error))
    with pytest.raises(RunError, match="failed on") as caught:
        PPOF(cfg=config | user).train()
    assert explain_failure(caught.value).exit_code == code
