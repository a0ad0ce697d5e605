"""The record of a script's loaders, cutting them short, and whether validation was reached."""

from tests.support import line_of, profile_file, write_script

SCRIPT = """
model = nn.DataParallel(nn.Linear(16, 4)).cuda()
teacher = nn.Linear(16, 4).cuda().eval()
loader = torch.utils.data.DataLoader(torch.randn(803, 16), batch_size=8, drop_last=True)
for epoch in range(2):
    model.train()
    for batches, x in enumerate(loader, 1):
        out = model(x)
        with torch.no_grad():
            target = teacher(x.cuda())
        F.mse_loss(out, target).backward()
    assert batches == len(loader) == len(iter(loader)) == 2
    model.eval()
    with torch.no_grad():
        model(torch.randn(8, 16))
"""


def test_a_teacher_is_not_validation_and_the_loader_is_recorded(tmp_path):
    path = write_script(tmp_path, SCRIPT)
    (trace,) = profile_file(path, gpus=2, steps=3).processes
    assert not trace.observations.validation_seen
    (loader,) = trace.loaders
    assert (loader.built_at.line, loader.site.line) == (line_of(path, "DataLoader("), line_of(path, "enumerate("))
    assert (loader.batch_size, loader.samples, loader.drop_last, loader.workers) == (8, 803, True, 0)


def test_a_shortened_loader_lets_the_script_reach_its_validation(tmp_path):
    run = profile_file(write_script(tmp_path, SCRIPT), gpus=2, shorten=2)
    assert (run.script.error, run.steps) == (None, 4)
    assert run.processes[0].observations.validation_seen
    # It did not give its last batch, so what that would do is still to be foreseen.
    assert run.processes[0].observations.finished_loaders == []
