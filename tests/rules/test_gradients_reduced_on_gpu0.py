import re

import pytest

from dpdoctor.analysis.timeline import Timeline
from tests.rules.fixing import code_in, memory_rules, run_printed_launch, run_source, swap
from tests.support import MIB, finding

RULE = "gradients-reduced-on-gpu0"

SOURCE = """
net = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))
model = nn.DataParallel(net).cuda()
for step in range(3):
    model.zero_grad()
    model(torch.randn(64, 2048).cuda()).square().mean().backward()
"""


def test_the_port_to_ddp_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE]
    assert f"an imbalance of about {before.imbalance:.1f} will remain" in found.message

    *set_up, _saving = code_in(found.fix)
    ported = swap(SOURCE, "model =", "\n".join(set_up)).replace("randn(64", "randn(32")
    after = run_printed_launch(tmp_path, ported, found.fix)
    assert after.script.error is None
    assert memory_rules(after) == []
    assert int(re.search(r"(\d+) MiB in step 2", found.message)[1]) == pytest.approx(after.highest_peak / MIB, rel=0.05)
    assert (found.severity, found.saves_bytes) == ("note", 0)

    # The step that follows the rebuilding of the buckets has the lower of the message's two figures.
    timeline = Timeline(after)
    third = next(span.start for span in after.processes[0].spans if span.step == 3)
    settled = timeline.peaks(lambda blocks: blocks[blocks["died"] > third])[0]
    assert int(re.search(r"peaks at (\d+) MiB", found.message)[1]) == pytest.approx(settled / MIB, rel=0.05)
    assert settled < 0.8 * before.highest_peak
