import json

from tests.fakecards.rig import SCRIPTS
from tests.support import dpdoctor


def test_compare_puts_simulated_ranks_on_the_wrappers_gpus():
    done = dpdoctor("compare", "--ddp", "--backend", "simulated", "--json", "-", SCRIPTS / "scale.py", 1, 3)
    assert done.returncode == 0, done.stderr
    devices = json.loads(done.stdout)["runs"]["ddp"]["devices"]
    assert [device["index"] for device in devices if device["in_job"]] == [1, 3]
    assert [device["index"] for device in devices if device["peak_allocated_bytes"]] == [1, 3]
