"""Every way of using DataParallel is seen, and the user's objects are left alone."""

import pytest

from tests.support import line_of, profile_on, write_script

SCRIPT = """
    import copy, gc, pickle, weakref

    class OwnForward(nn.DataParallel):
        def forward(self, x):
            replicas = self.replicate(self.module, self.device_ids)
            chunks, _ = self.scatter((x,), {}, self.device_ids)
            return self.gather(self.parallel_apply(replicas, chunks, [{}] * len(chunks)), self.output_device)

    class Uneven(nn.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            chunks = nn.parallel._functions.Scatter.apply(device_ids, [2, 6], 0, inputs[0])
            return [(chunk,) for chunk in chunks], [{}, {}]

    plain = nn.DataParallel(nn.Linear(4, 1)).cuda()
    direct = nn.DataParallel(nn.Linear(4, 2)).cuda()
    subclass = OwnForward(nn.Linear(4, 3)).cuda()
    uneven = Uneven(nn.Linear(4, 4)).cuda()
    bare = nn.Linear(4, 5).cuda()
    lazy = nn.LazyLinear(3).cuda()
    attributes = lambda: [sorted(vars(thing)) for thing in (plain, plain.module, plain.module.weight)]
    before = attributes()
    gc.disable()
    for step in range(3):
        x = torch.randn(8, 4).cuda()
        outputs = [
            plain(x),
            direct.forward(x),
            subclass(x),
            uneven(x),
            nn.parallel.data_parallel(bare, x),
        ]
        sum(output.sum() for output in outputs).backward()
        alive = [weakref.ref(tensor) for tensor in (x, *outputs)]
        del x, outputs
        assert not any(reference() is not None for reference in alive), "the tracker keeps a tensor alive"
    assert attributes() == before and not plain._forward_hooks and not plain.module._forward_pre_hooks
    assert b"dpdoctor" not in pickle.dumps(plain)
    copy.deepcopy(plain)(torch.randn(8, 4))

    # A reference cycle through a frame would hold the script's tensors until the next collection.
    def other_ways():
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.randn(16, 4), 8):
            optimizer.zero_grad()
            (plain.module(x.cuda()).sum() + lazy(x.to("cuda")).sum() + plain(x).sum()).backward()
            optimizer.step()
        with torch.no_grad():
            plain.eval()(x)

    torch.optim.SGD(plain.parameters(), 0.1).step()
    gc.collect()
    other_ways()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    cycles = [found for found in gc.garbage if type(found).__name__ in ("frame", "Tensor")]
    assert not cycles, [getattr(found, "f_code", "a tensor") for found in cycles]
"""


@pytest.fixture(scope="module")
def profiled(backend, tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("wrappers"), SCRIPT)
    run, done = profile_on(backend, script, gpus=2)
    assert done.returncode == 0, done.stderr
    return script, run


@pytest.mark.parametrize(
    ("call", "width", "chunks"),
    [
        ("    plain(x),", 1, [4, 4]),
        ("direct.forward(x)", 2, [4, 4]),
        ("self.replicate(", 3, [4, 4]),
        ("Scatter.apply(", 4, [2, 6]),
        ("data_parallel(bare", 5, [4, 4]),
    ],
)
def test_each_form_is_one_call_with_all_its_phases(profiled, call, width, chunks):
    script, run = profiled
    (trace,) = run.processes
    (seen,) = [c for c in trace.calls if c.step == 2 and c.outputs[0].shape.sizes == (8, width)]
    assert list(seen.inputs[0].chunks.values()) == chunks
    assert trace.wrappers[seen.wrapper].layers[0].parameters == 5 * width
    assert seen.outputs[0].got_gradient
    phases = {span.phase for span in trace.spans if span.call == seen.id}
    assert phases >= {"scatter", "replicate", "apply", "gather"}
    assert seen.site.line == line_of(script, call)


def test_several_wrappers_share_one_step(profiled):
    run = profiled[1]
    assert run.steps == 5
    for phase in ("replicate", "reduce"):
        spans = [span for span in run.processes[0].spans if (span.step, span.phase) == (2, phase)]
        assert sum(span.moved_bytes[1] for span in spans) == 4 * 5 * (1 + 2 + 3 + 4 + 5)
