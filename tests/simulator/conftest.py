import functools
import json
from unittest import mock

import pytest

from tests.simulator.names import SCRIPTS
from tests.support import profile_file


@pytest.fixture(scope="session")
def outcome(tmp_path_factory):
    """`outcome(script, check)` is the check's traceback, or None if it passed. Each script runs once."""

    @functools.cache
    def run_script(script, values):
        file = tmp_path_factory.mktemp("checks") / "outcomes.jsonl"
        file.touch()
        with mock.patch.dict("os.environ", REAL_GRADIENTS=str(int(values == "real")), HF_HUB_OFFLINE="1"):
            try:
                ending = profile_file(
                    SCRIPTS / script, file, gpus=2, real_values=values == "real", allow_writes=True
                ).script
            except Exception as error:
                # Or it would not be cached, and the script would run again for every check.
                return {}, error
        return dict(map(json.loads, file.read_text(encoding="utf-8").splitlines())), ending

    def look_up(script, check, values="plausible"):
        outcomes, ending = run_script(script, values)
        return outcomes.get(check, f"The script ended before this check: {ending}")

    return look_up
