"""A late zero_grad and kept tensors: each patch leaves the numbers alone, and a script that tempts one gets none."""

import pytest

from tests.codemod.workshop import Workshop, assert_same


def late(between="pass", clearing="opt.zero_grad()", before="pass", after="pass"):
    return f"""
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    {before}
    for step in STEPS:
        loss = F.cross_entropy(model(x), y.cuda())
        {between}
        {clearing}  # here
        loss.backward()
        opt.step()
        {after}
    """


def kept(keep, use, start="kept = []"):
    return f"""
    {start}
    for step in STEPS:
        out = model(x).repeat(1, 20)  # here
        loss = F.cross_entropy(out, y.cuda())
        loss.backward(retain_graph=True)
        {keep}
    {use}
    """


ZEROS = "opt.zero_grad(set_to_none=False)"
LATE = {
    "plain": late(),
    "skips": late("if step == 2: continue"),
    "zeros": late(clearing=ZEROS),
    "two": late(clearing="for each in [opt]: each.zero_grad()").replace(": each", ":\n            each"),
    "library_attack": late("if step > 1: attack(loss, retain_graph=True)", before="attack = torch.Tensor.backward"),
    "attack": late("if step > 1: loss.backward(retain_graph=True)"),
    "reads": late("said = step and norm()", before="def norm(): return net[0].weight.grad.norm().item()"),
    "accumulates": late("if step % 2 == 0:", "    opt.zero_grad()"),
    "rebinds": late("opt = torch.optim.SGD(model.parameters(), 0.1)"),
    "skips_and_reads": late("if step == 3: break") + "said = net[0].weight.grad.sum().item()",
    "zeros_are_read": late(clearing=ZEROS, after="net[0].bias.grad.mul_(2)"),
    "zeros_and_a_branch": late("loss = loss if step < 2 else net[0].bias.sum()", ZEROS),
    "zeros_and_a_freeze": late(clearing=ZEROS, after="if step == 2: net[0].requires_grad_(False)"),
}
KEPT = {
    "listed": kept(
        "kept.append(out)", "said = (torch.cat(kept).argmax(-1, True) if step else kept[0].argmax()).tolist()"
    ),
    "total": kept("kept += loss * 2", "said = round(kept.item(), 3)", "kept = 0"),
    "meets_labels": kept("kept.append(out.detach())", "said = (kept[0].argmax(-1) == y.cuda()).sum().item()"),
    "joined_late": kept("kept.append(out.detach())", "if step > 9: kept.append(weights)"),
    "trained_late": kept("kept.append(loss)", "if step > 9: sum(kept).backward()"),
    "changed_after": kept("kept.append(out.data); out.data.zero_()", "said = kept[0].sum().item()"),
    "sometimes_a_number": kept("if step: loss = 0.0\n        kept += loss", "", "kept = 0"),
    "given_away": kept("kept.append(loss)", "if step > 9: train(kept)", "kept, train = [], torch.Tensor.backward"),
}
RULES = dict.fromkeys(LATE, "gradients-kept-through-forward") | dict.fromkeys(KEPT, "tensors-kept-across-steps")


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("one_line"), RULES, LATE | KEPT)


@pytest.mark.parametrize(
    ("name", "code", "clearings"),
    [
        ("plain", "STEPS:\n    opt.zero_grad()  # here\n    loss =", 1),
        ("skips", "STEPS:\n    opt.zero_grad()", 1),
        ("zeros", "STEPS:\n    opt.zero_grad()", 1),
        ("two", "STEPS:\n    for each in [opt]:\n        each.zero_grad()", 1),
        ("library_attack", "STEPS:\n    opt.zero_grad()", 2),
        ("listed", "kept.append(out.detach().cpu())", 0),
        ("total", "kept += (loss * 2).detach()", 0),
    ],
)
def test_the_patch_leaves_the_same_numbers(workshop, name, code, clearings):
    assert code in workshop.text(name)
    assert workshop.text(name).count("zero_grad") == clearings
    assert workshop.doubts[name] is None
    assert_same(workshop.left(name, patched=False), workshop.left(name, patched=True))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("attack", "can use gradients between"),
        ("reads", "can use gradients between"),
        ("accumulates", "may not run each time"),
        ("rebinds", "sets what zero_grad is called on"),
        ("skips_and_reads", "can skip zero_grad"),
        ("zeros_are_read", "gradients that stay in place"),
        ("meets_labels", "on the GPU"),
        ("joined_late", "on the GPU"),
        ("trained_late", "can need the graph"),
        ("changed_after", "can change the tensor"),
        ("sometimes_a_number", "may not always be a tensor"),
    ],
)
def test_a_script_that_the_patch_would_change_is_refused(workshop, name, reason):
    assert reason in workshop.refusals[name]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("zeros_and_a_branch", "chooses what is computed"),
        ("zeros_and_a_freeze", "can freeze parameters"),
        ("given_away", "may need its graph"),
    ],
)
def test_a_patch_that_a_later_step_may_break_is_unsafe(workshop, name, reason):
    assert reason in workshop.doubts[name]
