import pytest

from tests.simulator.names import checks_in

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("check", checks_in("against_cpu.py"))
@pytest.mark.parametrize("values", ["plausible", "real"])
def test_ops_agree_with_the_cpu(outcome, values, check):
    failure = outcome("against_cpu.py", check, values)
    assert failure is None, failure
