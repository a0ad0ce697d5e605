"""Scripts that change something after the steps that a proof sees. A patch is right to the end, or it is unsafe."""

import pytest

from tests.codemod.workshop import Workshop, assert_same

LOSS, OUTPUT, INPUT = "loss-on-output-device", "unused-gathered-output", "input-on-gpu0"
VALIDATION, CHECKPOINT = "validation-with-gradients", "checkpoint-kept-on-gpu"
VECTOR, AUTOCAST = "loss-is-a-vector", "autocast-dtype-lost"


def loop(first, change, step):
    """`change` is made in the third step. The proof sees the first."""
    lines = [*first, "for step in STEPS:", "    if step == 2:", f"        {change}", *(f"    {line}" for line in step)]
    return "\n".join(lines)


def with_criterion(change, criterion="nn.CrossEntropyLoss()", first=()):
    step = ["out = model(x)", "loss = criterion(out, y.cuda())", "loss.sum().backward()"]
    return loop([*first, f"criterion = {criterion}"], change, step)


def with_term(term, first="strength = 0.0", change="strength = 1.0"):
    return loop([first], change, ["out = model(x)", f"loss = {term}", "loss.backward()"])


OWN_LOSS = """
class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss()

    def forward(self, out, y):
        return self.inner(out, y)
""".split("\n")
PACKING = """
class Net(nn.Module):
    pack = staticmethod(lambda loss, logits: (loss, logits))

    def __init__(self):
        super().__init__()
        self.net = net

    def forward(self, x, y):
        out = self.net(x)
        return self.pack(F.cross_entropy(out, y)[None], out.repeat(1, 100))

model = nn.DataParallel(Net())
""".split("\n")
TRIMMED = ["losses, logits = model(x, y)", "loss = losses.mean()", "loss.backward()"]
IMAGES = ["x = torch.randn(11, 50, 4)", "model = nn.DataParallel(nn.Sequential(net, nn.Flatten()))"]
UPLOAD = ["batch = x.cuda()  # here", "loss = F.cross_entropy(model(batch), y.cuda())", "loss.backward()"]
TRAIN = "loss = F.cross_entropy(model(x), y.cuda())\nloss.backward()\nmodel.eval()\n"
ATTACKS = (
    TRAIN
    + """
def clean(x):
    return x

class Attack:
    def __call__(self, x):
        x = x.cuda().requires_grad_()
        return x + torch.autograd.grad(net(x).sum(), x)[0]
"""
)
SAVE = """
import io
file = io.BytesIO()
torch.save({"model": model.state_dict(), "best": weights.sum(), "weights": weights}, file)
file.seek(0)
state = torch.load(file)  # here
model.load_state_dict(state["model"])
""".split("\n")
STEP = ["loss = F.cross_entropy(model(x), y.cuda())", "loss.backward()"]


def inside(result):
    return f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.criterion, self.is_late = net, nn.CrossEntropyLoss(), False

    def forward(self, x, labels):
        out = self.net(x)
        return {result}

model = nn.DataParallel(Net())
x, y = x.cuda(), y.cuda()
""".split("\n")


JOIN = ["loss = model(x, y)", "loss.backward()"]
BFLOAT16 = ['with torch.autocast("cuda", torch.bfloat16):', "    out = model(x)", "out.float().mean().backward()"]

RIGHT = {
    "class_weights": (LOSS, with_criterion("criterion.weight = weights")),
    "ignored_class": (LOSS, with_criterion("criterion.ignore_index, criterion.label_smoothing = 1, 0.3")),
    "reduction_set": (LOSS, with_criterion('criterion.reduction = "none"')),
    "other_class": (LOSS, with_criterion("criterion = nn.MultiMarginLoss()")),
    "criterion_becomes_a_function": (LOSS, with_criterion("criterion = lambda out, y: out.std()")),
    "criterion_from_a_list": (LOSS, loop(
        ["criteria = [nn.CrossEntropyLoss(), nn.MultiMarginLoss()]"], "pass",
        ["loss = criteria[step // 2](model(x), y.cuda())", "loss.backward()"],
    )),
    "criterion_hook": (LOSS, with_criterion("criterion.register_forward_hook(lambda m, args, loss: loss.sqrt())")),
    "wrapper_hook": (LOSS, with_criterion("model.register_forward_hook(lambda m, args, out: out - out.mean(0))")),
    "module_replaced": (LOSS, with_criterion("model.module = nn.Linear(4, 5).cuda()")),
    "unwrapped": (LOSS, with_criterion("model, x = model.module, x.cuda()")),
    "fewer_gpus": (LOSS, with_criterion(
        "model.device_ids = [0, 1]", first=["model.module = nn.Sequential(net, nn.BatchNorm1d(5)).cuda()"]
    )),
    "soft_targets": (LOSS, with_criterion("y = torch.rand(11, 5).softmax(1)")),
    "number_becomes_a_tensor": (LOSS, with_term(
        "F.cross_entropy(out * scale, y.cuda())", "scale = 2.0", "scale = weights"
    )),
    "batch_becomes_one_row": (LOSS, with_term(
        "(out * mask).square().mean()", "mask = torch.ones(11, 1).cuda()", "mask = weights[None]"
    )),
    "unreduced_criterion_reduces": (LOSS, with_term(
        "(criterion(out, y.cuda()) * y.cuda()).mean()", 'criterion = nn.CrossEntropyLoss(reduction="none")',
        'criterion.reduction = "mean"',
    )),
    "weights_for_each_sample": (LOSS, with_term(
        "criterion(out, torch.ones(11, 5).cuda())", "criterion = nn.BCEWithLogitsLoss()",
        "criterion.weight = torch.rand(11, 5).cuda()",
    )),
    "argument_never_given": (LOSS, with_criterion("pass", "own", [
        "def own(out, y, mask=None):",
        "    if mask is None:",
        "        return F.cross_entropy(out, y)",
        "    return F.cross_entropy(out[mask], y[mask])",
    ])),
    "mask_cast_twice": (LOSS, with_term(
        "F.cross_entropy(out[padded.cuda().to(torch.bool)], y.cuda()[padded.cuda().to(torch.bool)])",
        "pass", "padded = y % 2",
    )),
    "own_loss_left_alone": (LOSS, with_criterion("pass", "Own()", OWN_LOSS)),
    "inner_weights": (LOSS, with_criterion("criterion.inner.weight = weights", "Own()", OWN_LOSS)),
    "inner_reduction": (LOSS, with_criterion('criterion.inner.reduction = "sum"', "Own()", OWN_LOSS)),
    "hook_reads_the_outputs": (OUTPUT, loop(
        PACKING, "model.register_forward_hook(lambda m, args, out: (out[0] + out[1].mean(), None))", TRIMMED
    )),
    "trimmed_module_replaced": (OUTPUT, loop(
        PACKING, "net = nn.Linear(4, 5).cuda(); model.module = Net()", TRIMMED
    )),
    "hook_reads_the_batch": (INPUT, loop(
        IMAGES, "model.register_forward_pre_hook(lambda m, args: args[0] * weights[:4])", UPLOAD
    )),
    "batch_for_the_bare_model": (INPUT, loop(IMAGES, "model = model.module", UPLOAD)),
    "attack_in_the_loop": (VALIDATION, ATTACKS + loop(
        ["attack = Attack()"], "x = attack(x).detach()", ["said = model(x).sum().item()"]
    )),
    "attack_from_a_list": (VALIDATION, ATTACKS + """
def validate(attack):
    for _ in range(2):
        batch = attack(x).detach()
        out = model(batch)
    return out.sum().item()

attacks = [clean, Attack()]
for step in STEPS:
    said = validate(attacks[step // 2])
"""),
    "trains_by_a_flag": (VALIDATION, """
def run(adapt):
    loss = F.cross_entropy(model(x), y.cuda())
    if adapt:
        loss.backward()

run(True)
model.eval()
for step in STEPS:
    run(step == 2)
"""),
    "plain_code_that_did_not_run": (VALIDATION, TRAIN + loop(
        [], "print(torch.zeros(1).sum().item())", ["said = model(x).sum().item()"]
    )),
}  # fmt: skip

# For each: the code that the reason must name.
UNSAFE = {
    "inner_weights_out_of_reach": (LOSS, "inner.weight = weights", with_criterion(
        "inner.weight = weights", "lambda out, y: inner(out, y)", ["inner = nn.CrossEntropyLoss()"]
    )),
    "inner_reduction_out_of_reach": (LOSS, "inner.reduction =", with_criterion(
        "pass", "lambda out, y: inner(out, y)", ["inner = nn.CrossEntropyLoss()"]
    ) + '\n    inner.reduction = ["mean", "sum"][step // 2]'),
    "function_rebound": (LOSS, "F.multi_margin_loss", with_criterion(
        "criterion = F.multi_margin_loss", "F.cross_entropy"
    )),
    "function_from_a_list": (LOSS, "functions[step // 2]", loop(
        ["functions = [F.cross_entropy, lambda out, y: out.std()]"], "pass",
        ["loss = functions[step // 2](model(x), y.cuda())", "loss.backward()"],
    )),
    "short_circuit_in_a_callee": (LOSS, "out.std()", with_criterion("is_late = True", "own", [
        "is_late = False",
        "extra = lambda out: is_late and out.std()",
        "def own(out, y):",
        "    return F.cross_entropy(out, y) + extra(out)",
    ])),
    "never_skipped": (LOSS, "(`averages`) never failed", with_criterion("averages = False", "own", [
        "averages = True",
        "def own(out, y):",
        '    loss = F.cross_entropy(out, y, reduction="sum")',
        "    if averages:",
        "        loss = loss / len(y)",
        "    return loss",
    ])),
    "argument_given_later": (LOSS, "losses.topk", with_term("own(out, y.cuda(), hardest)", """
def own(out, y, hardest=None):
    losses = F.cross_entropy(out, y, reduction="none")
    if hardest is not None:
        losses = losses.topk(hardest).values
    return losses.mean()

hardest = None""", "hardest = 2")),
    "centred_later": (LOSS, "how the batch is split", with_term(
        "F.cross_entropy(out - strength * out.detach().mean(0), y.cuda())"
    )),
    "fewer_rows_later": (LOSS, "part of the batch", with_term("out[:rows].square().mean()", "rows = 99", "rows = 2")),
    "changed_between_call_and_loss": (LOSS, "criterion.weight = weights", """
criterion = nn.CrossEntropyLoss()

def tune():
    if step == 2:
        criterion.weight = weights

for step in STEPS:
    out = model(x)
    tune()
    criterion(out, y.cuda()).backward()
"""),
    "attack_on_the_line": (VALIDATION, "attack(x)", ATTACKS + """
attack = Attack()
for step in STEPS:
    out = model(attack(x) if step == 2 else x)
"""),
    "attack_by_name": (VALIDATION, "attacks[step // 2]", ATTACKS + """
attacks = [clean, Attack()]
for step in STEPS:
    attack = attacks[step // 2]
    out = model(attack(x))
"""),
    "attack_by_turn": (VALIDATION, "can be another value each time", ATTACKS + """
def validate(attack):
    return model(attack(x)).sum().item()

for step, attack in zip(STEPS, [clean, clean, Attack(), clean]):
    said = validate(attack)
"""),
    "result_for_an_object": (VALIDATION, "saliency(out)", TRAIN + """
class Saliency:
    def __call__(self, out):
        return torch.autograd.grad(out.sum(), net[0].weight)

saliency = Saliency()
for step in STEPS:
    out = model(x)
    if step == 2:
        saliency(out)
"""),
    "forward_by_a_flag": (VALIDATION, "requires_grad_", """
class Net(nn.Module):
    def forward(self, x):
        return self.net(x.requires_grad_(self.explains))

model.module = Net()
model.module.net, model.module.explains = net, False
""" + TRAIN + "out = model(x)"),
    "layer_added_later": (VALIDATION, "return torch.autograd.grad", TRAIN + """
class Forces(nn.Module):
    def forward(self, x):
        return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]
""" + loop([], "net.append(Forces())", ["out = model(x)"])),
    "weights_for_a_criterion": (CHECKPOINT, "gives part of the checkpoint", loop(
        [*SAVE, "criterion = nn.CrossEntropyLoss()", 'criterion.weight = state["weights"]'],
        "criterion(model(x), y.cuda())", STEP,
    )),
    "number_stacked": (CHECKPOINT, "torch.stack", loop(
        [*SAVE, 'best = state["best"]'], "torch.stack([best, loss])", STEP
    )),
    "device_borrowed": (CHECKPOINT, "wherever the checkpoint is", loop(
        SAVE, 'x = x.to(state["weights"].device)', STEP
    )),
    "another_sum": (VECTOR, "out.sum()", loop(
        inside("out.sum() if self.is_late else out.mean()"), "model.module.is_late = True", JOIN
    )),
    "padding_later": (VECTOR, "ignore_index = 1", loop(
        inside("self.criterion(out, labels)"), "model.module.criterion.ignore_index = 1", JOIN
    )),
    "criterion_swapped_by_a_helper": (VECTOR, "nn.CrossEntropyLoss(weights)", loop(
        [*inside("self.criterion(out, labels)"), "def reweight(m):", "    m.criterion = nn.CrossEntropyLoss(weights)"],
        "reweight(model.module)", JOIN,
    )),
    "set_by_a_computed_name": (VECTOR, "setattr(model.module, name", loop(
        [*inside("self.criterion(out, labels)"), 'name = "criterion"'], "setattr(model.module, name, F.nll_loss)", JOIN
    )),
    "read_only_by_a_library": (VECTOR, "inner.log_target = True", loop(
        [*inside("self.criterion(out, out.detach().exp())"), "inner = model.module.criterion = nn.KLDivLoss()"],
        "inner.log_target = True", JOIN,
    )),
    "set_by_another_constructor": (VECTOR, "m.criterion = F.nll_loss", loop(
        [*inside("self.criterion(out, labels)"), "class Swap:\n def __init__(self, m):\n  m.criterion = F.nll_loss"],
        "Swap(model.module)", JOIN,
    )),
    "branch_in_another_type": (AUTOCAST, "out.numpy()", loop(
        inside("out.numpy() if self.is_late else out"), "model.module.is_late = True",
        [line.replace("model(x)", "model(x, y)") for line in BFLOAT16],
    )),
    "count_from_the_data": (VECTOR, "divides by a count", loop(
        inside("(out * (labels > 0)[:, None]).sum() / int((labels > 0).sum())"), "y = padded.cuda()", JOIN
    )),
    "each_gpus_loss_read": (VECTOR, "loss[1]", loop(inside("out.mean()"), "said = loss[1]", JOIN)),
    "read_by_numpy": (AUTOCAST, "out.detach()", loop([], "out.detach().cpu().numpy()", BFLOAT16)),
    "exact_class": (AUTOCAST, "exact class", loop([], "said = type(model) is nn.DataParallel", BFLOAT16)),
}  # fmt: skip

# For each: what the refusal must say.
REFUSED = {
    "summed_up": (VALIDATION, "no condition beside it says when", """
total = 0
for is_last in (True, False):
    model.train(is_last)
    total = total + model(x).mean()
    if is_last:
        total.backward()
        total = 0
"""),
    "trained_through_an_alias": (VALIDATION, "can reach the backward pass", TRAIN + """
def score():
    return model(x).sum()
""" + loop(["objectives = [score]"], "objectives[0]().backward()", ["said = score().item()"])),
    "trained_through_an_object": (VALIDATION, "can reach the backward pass", TRAIN + """
class Score:
    def __call__(self):
        return model(x).sum()
""" + loop(["score = Score()"], "score().backward()", ["said = score().item()"])),
    "shuffled_on_the_gpu": (INPUT, "uses the batch on the GPU too", "\n".join(IMAGES) + """
for step in STEPS:
    batch = x.cuda()  # here
    if step == 2:
        batch = batch[torch.randperm(11).cuda()]
    F.cross_entropy(model(batch), y.cuda()).backward()
"""),
}  # fmt: skip


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    # Only the first passes of a run are inspected, and these two rules need that.
    cases = dict(sorted((RIGHT | UNSAFE | REFUSED).items(), key=lambda item: item[1][0] not in (VECTOR, AUTOCAST)))
    rules, scripts = ({name: case[place] for name, case in cases.items()} for place in (0, -1))
    return Workshop(tmp_path_factory.mktemp("late"), rules, scripts)


@pytest.mark.parametrize("name", RIGHT)
def test_a_proved_patch_is_right_to_the_end(workshop, name):
    assert workshop.text(name) and workshop.doubts[name] is None
    assert_same(workshop.left(name, patched=False), workshop.left(name, patched=True))


@pytest.mark.parametrize("name", UNSAFE)
def test_what_the_proof_did_not_see_makes_a_patch_unsafe_and_is_named(workshop, name):
    assert workshop.text(name) and UNSAFE[name][1] in (workshop.doubts[name] or "")


@pytest.mark.parametrize("name", REFUSED)
def test_there_is_no_patch_where_a_later_line_needs_what_it_would_take_away(workshop, name):
    assert REFUSED[name][1] in workshop.refusals[name]


def test_a_value_that_the_loss_converts_twice_is_passed_once(workshop):
    assert "def forward(self, x, padded, y):" in workshop.text("mask_cast_twice")


def test_a_whole_loop_loses_its_gradients_only_if_nothing_in_it_can_need_them(workshop):
    assert "with torch.no_grad():\n    for step" in workshop.text("plain_code_that_did_not_run")
    assert "    with torch.no_grad():\n        said" in workshop.text("attack_in_the_loop")
