"""The five phases and the owners of memory, checked against tensor sizes on both back ends."""

import pytest

from tests.support import line_of, peaks, profile_on, write_script

ROWS, INPUTS, HIDDEN, OUTPUTS = 1024, 512, 2048, 4096
WEIGHTS = 4 * ((INPUTS + 1) * HIDDEN + (HIDDEN + 1) * OUTPUTS)

SCRIPT = f"""
    net = nn.Sequential(nn.Linear({INPUTS}, {HIDDEN}), nn.ReLU(), nn.Linear({HIDDEN}, {OUTPUTS}))
    model = nn.DataParallel(net).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(5):
        optimizer.zero_grad()
        scores = model(torch.randn({ROWS}, {INPUTS}))
        loss = F.cross_entropy(scores, torch.randint({OUTPUTS}, ({ROWS},)).cuda())
        loss.backward()
        optimizer.step()
        if step == 3:
            print("peaks", *[torch.cuda.max_memory_allocated(gpu) for gpu in range(4)])
        if step >= 3:
            for gpu in range(4):
                torch.cuda.reset_peak_memory_stats(gpu)
"""


@pytest.fixture(scope="module")
def profiled(backend, tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("phases"), SCRIPT)
    return script, *profile_on(backend, script)


def bytes_by_gpu(run, name):
    (phase,) = [phase for phase in run.phases if phase.name == name]
    assert phase.seconds > 0
    assert all(share.seconds is not None for share in phase.devices)
    assert phase.bytes == sum(share.bytes for share in phase.devices)
    return [share.bytes for share in phase.devices]


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        ("scatter", [ROWS * INPUTS] * 4),
        ("replicate", [0, WEIGHTS, WEIGHTS, WEIGHTS]),
        ("apply", [ROWS * (HIDDEN + OUTPUTS)] * 4),
        ("gather", [0, ROWS * OUTPUTS, ROWS * OUTPUTS, ROWS * OUTPUTS]),
        ("reduce", [0, WEIGHTS, WEIGHTS, WEIGHTS]),
    ],
)
def test_each_phase_moves_its_tensors_bytes(profiled, phase, expected):
    # A quarter of the rows at four bytes each is one byte a row.
    assert bytes_by_gpu(profiled[1], phase) == expected


def test_the_rest_of_the_step_is_timed_too(profiled):
    seconds = {phase.name: phase.seconds for phase in profiled[1].phases}
    assert min(seconds["loss"], seconds["backward"], seconds["optimizer"]) > 0


def test_chunks_are_recorded(profiled):
    (given,) = profiled[1].processes[0].calls[0].inputs
    assert (given.device, given.chunks) == (None, dict.fromkeys(range(4), ROWS // 4))


def test_resetting_the_counters_does_not_spoil_the_peaks(profiled):
    _, run, done = profiled
    (printed,) = [line.split()[1:] for line in done.stderr.splitlines() if line.startswith("peaks")]
    assert peaks(run) == pytest.approx([int(peak) for peak in printed], rel=0.005)


def test_every_block_at_the_peak_has_a_category_and_a_line(profiled):
    script, run, _ = profiled
    for device in run.devices:
        assert sum(row.bytes for row in device.at_peak) == device.peak_allocated_bytes
        assert all(row.file == str(script) for row in device.at_peak if row.category != "rounding")

    def held(gpu, category):
        rows = [row for row in run.devices[gpu].at_peak if row.category == category]
        return sum(row.bytes for row in rows), {row.line for row in rows}

    assert held(0, "parameter") == (WEIGHTS, {line_of(script, "DataParallel(net)")})
    assert held(0, "optimizer-state") == (WEIGHTS, {line_of(script, "optimizer.step()")})
    assert held(0, "gathered-output") == (4 * ROWS * OUTPUTS, {line_of(script, "scores = model")})
    assert held(0, "workspace")[0] >= 2 * 8_519_680
    assert held(1, "replica")[1] == {line_of(script, "scores = model")}
    assert held(1, "parameter")[0] == held(1, "optimizer-state")[0] == 0


def test_running_out_of_memory_is_torchs_own_error_and_is_reported(backend, tmp_path):
    script = write_script(
        tmp_path,
        """
        kept = torch.empty(150 * 2**20, dtype=torch.uint8, device="cuda:1")
        fits = torch.empty(350 * 2**20, dtype=torch.uint8, device="cuda:0")
        too_much = torch.empty(100 * 2**20, dtype=torch.uint8, device="cuda:1")
        """,
    )
    run, done = profile_on(backend, script, gpus=2, options=["--gpu-memory", "400MiB,200MiB"])
    assert done.returncode == 3
    assert (run.script.error.type, run.script.error.line) == ("OutOfMemoryError", line_of(script, "too_much"))
    assert [(row.bytes, row.line) for row in run.devices[1].at_peak] == [(150 * 2**20, line_of(script, "kept ="))]
    assert "GPU 1 ran out of memory asking for 100 MiB" in done.stderr
    assert run.devices[1].needed_bytes == (250 * 2**20 if backend == "simulated" else None)
