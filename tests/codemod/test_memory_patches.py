"""Outputs, inputs, checkpoints and validation: each patch leaves the numbers alone, on paths not taken too."""

import pytest

from tests.codemod.workshop import Workshop, assert_same

WITH_LOSS = """
    class Net(nn.Module):
        def __init__(self, pack):
            super().__init__()
            self.net, self.pack = net, pack

        def forward(self, x, y):
            out = self.net(x)
            return self.pack(F.cross_entropy(out, y)[None], out.repeat(1, 100))

    as_tuple = lambda loss, logits: (loss, logits)
    as_dict = lambda loss, logits: {"loss": loss, "logits": logits}
"""
TRAIN = "\n    loss = F.cross_entropy(model(x), y.cuda())\n    loss.backward()\n"
SAVE = """
    import io
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "epoch": 3, "best": weights.sum()}, file)
    file.seek(0)
"""
IMAGES = "\n    x = torch.randn(11, 50, 4)\n    model = nn.DataParallel(nn.Sequential(net, nn.Flatten()))\n"

# For each script: what its patch must contain, or what the refusal or the warning must say.
SCRIPTS = {
    "unused-gathered-output": {
        "unpacked": ("patch", "losses, logits = trimmed(model)(x, y)\n", WITH_LOSS + """
    model = nn.DataParallel(Net(as_tuple))
    losses, logits = model(x, y)
    loss = losses.mean()
    loss.backward()
    del logits
    with torch.no_grad():
        said = model(x, y)[1].shape
    """),
        "by_key": ("patch", 'if key != "logits"}', WITH_LOSS + """
    model = nn.DataParallel(Net(as_dict))
    result = model(x, y=y)
    result["loss"].mean().backward()
    """),
        "by_place": ("patch", "trimmed(model)(x, y)[0].mean()", WITH_LOSS + """
    model = nn.DataParallel(Net(as_tuple))
    model(x, y)[0].mean().backward()
    """),
        "fed_by_two_calls": ("patch", "value if place == 1 else None", WITH_LOSS + """
    model = nn.DataParallel(Net(lambda loss, logits: (logits, loss)))
    if len(x) > 100:
        result = model(x[:100], y[:100])
    else:
        result = model(x, y)
    result[1].mean().backward()
    """),
        "sliced_later": ("patch", "outputs = trimmed(model).forward(x, y)", WITH_LOSS + """
    model = nn.DataParallel(Net(as_tuple))
    outputs = model.forward(x, y)
    loss, logits = outputs[:2]
    loss = loss.mean()
    loss.backward()
    """),
        "named_and_unread": ("patch", '{**outputs, "logits": None}', WITH_LOSS + """
    model = nn.DataParallel(Net(as_dict))
    result = model(x, y)
    loss, logits = result["loss"].mean(), result["logits"]
    loss.backward()
    """),
        "sliced_and_read": ("refused", "`logits` feeds other code", WITH_LOSS + """
    model = nn.DataParallel(Net(as_tuple))
    losses, logits = model(x, y)[:2]
    losses.mean().backward()
    if len(x) > 100:
        print(logits)
    """),
        "read_later": ("refused", "`logits` feeds other code", WITH_LOSS + """
    model = nn.DataParallel(Net(as_tuple))
    losses, logits = model(x, y)
    losses.mean().backward()
    if len(x) > 100:
        print(logits)
    """),
        "handed_on": ("refused", "feed other code", WITH_LOSS + """
    model = nn.DataParallel(Net(as_dict))
    result = model(x, y)
    result["loss"].mean().backward()
    history = [result]
    """),
    },
    "input-on-gpu0": {
        "beside_labels": ("patch", "\ny = y.cuda()  # here\nsaid", IMAGES + """
    x, y = x.cuda(), y.cuda()  # here
    said = x.size(0)""" + TRAIN),
        "with_a_cast": ("patch", "x = x.double().to(torch.float32)", IMAGES + """
    x = x.double().to("cuda", torch.float32)  # here""" + TRAIN),
        "dict": ("patch", '"y"].cuda())', IMAGES + """
    batch = {"x": x, "y": y}
    batch = {key: value.cuda() for key, value in batch.items()}  # here
    F.cross_entropy(model(batch["x"]), batch["y"]).backward()
    """),
        "in_the_caller": ("patch", "step(x, y.cuda())", IMAGES + """
    def step(images, labels):
        F.cross_entropy(model(images), labels).backward()

    step(x.cuda(), y.cuda())  # here
    """),
        "wrapped_on_condition": ("patch", "if not isinstance(model, nn.DataParallel):\n    x = x.cuda()", """
    x, model = torch.randn(11, 50, 4), nn.Sequential(net, nn.Flatten())
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    x = x.cuda()  # here""" + TRAIN),
        "on_one_line": ("patch", "if len(x): y = y.cuda()  # here", IMAGES + """
    if len(x): x, y = x.cuda(), y.cuda()  # here""" + TRAIN),
        "labels_follow_it": ("refused", "uses the batch on the GPU too", IMAGES + """
    x = x.cuda()  # here
    F.cross_entropy(model(x), y.to(x.device)).backward()
    """),
        "used_under_a_flag": ("refused", "uses the batch on the GPU too", IMAGES + """
    x = x.cuda()  # here
    if len(x) > 100:
        net(x)""" + TRAIN),
    },
    "checkpoint-kept-on-gpu": {
        "plain": ("patch", 'torch.load(file, map_location="cpu")', SAVE + """
    state = torch.load(file)  # here
    model.load_state_dict({key: value for key, value in state["model"].items()})
    said = state["epoch"] + 1
    if len(x) > 100:
        said = weights * state["epoch"]""" + TRAIN),
        "given_a_place": ("patch", 'torch.load(file, "cpu", weights_only=True)', SAVE + """
    def read():
        return torch.load(file, "cuda:0", weights_only=True)  # here

    model.load_state_dict(read()["model"])""" + TRAIN),
        "assigned": ("refused", "the model's weights", SAVE + """
    model.load_state_dict(torch.load(file)["model"], assign=True)  # here""" + TRAIN),
        "used_at_the_end": ("unsafe", "did not run", SAVE + """
    start = None
    state = torch.load(file)  # here
    if len(x) > 100:
        start = state["model"]
    if start is not None:
        drift = net[0].weight - start["module.0.weight"]""" + TRAIN),
    },
    "validation-with-gradients": {
        "loop": ("patch", "with torch.no_grad():\n    for _ in range(2):", TRAIN + """
    model.eval()
    total = 0
    for _ in range(2):
        total += F.cross_entropy(model(x), y.cuda())
    said = round(total.item(), 4)
    """),
        "shared_function": ("patch", "set_grad_enabled(torch.is_grad_enabled() and bool(train)):", """
    def run(train):
        loss = F.cross_entropy(model(x), y.cuda())
        if train:
            loss.backward()
        return round(loss.item(), 4)

    run(True)
    model.eval()
    said = run(False)
    """),
        "one_loop_for_both": ("patch", "and bool(training)):\n        loss =", """
    for training in (True, False):
        model.train(training)
        loss = F.cross_entropy(model(x), y.cuda())
        if training:
            loss.backward()
    """),
        "loop_with_a_saliency_map": ("patch", "in range(2):\n    with torch.no_grad():", TRAIN + """
    def saliency(x):
        return torch.autograd.grad(net(x).sum(), x)

    for _ in range(2):
        out = model(x)
        if len(x) > 100:
            saliency(x)
    """),
        "joins_the_loss_later": ("refused", "can reach the backward pass", """
    entropy = model(x).softmax(1).log().mean()
    extra = 0
    if len(x) > 100:
        extra = entropy
    loss = F.cross_entropy(model(x), y.cuda()) + extra
    loss.backward()
    """),
        "attacked_under_a_flag": ("refused", "can reach the backward pass", TRAIN + """
    def attack(scores, x):
        return torch.autograd.grad(scores.sum(), x)

    out = model(x)
    if len(x) > 100:
        attack(out, x)
    """),
    },
}  # fmt: skip


def scripts_that_are(kind):
    return [(rule, name) for rule, scripts in SCRIPTS.items() for name in scripts if scripts[name][0] == kind]


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    rules = {name: rule for rule, scripts in SCRIPTS.items() for name in scripts}
    texts = {name: SCRIPTS[rule][name][2] for name, rule in rules.items()}
    return Workshop(tmp_path_factory.mktemp("memory"), rules, texts)


@pytest.mark.parametrize(("rule", "name"), scripts_that_are("patch"))
def test_the_patched_script_computes_the_same(workshop, rule, name):
    assert SCRIPTS[rule][name][1] in workshop.text(name)
    assert workshop.doubts[name] is None
    assert_same(workshop.left(name, patched=False), workshop.left(name, patched=True))


@pytest.mark.parametrize(("rule", "name"), scripts_that_are("refused"))
def test_a_tempting_script_is_left_alone(workshop, rule, name):
    assert SCRIPTS[rule][name][1] in workshop.refusals[name]


@pytest.mark.parametrize(("rule", "name"), scripts_that_are("unsafe"))
def test_a_use_that_did_not_run_makes_the_patch_unsafe(workshop, rule, name):
    assert SCRIPTS[rule][name][1] in workshop.doubts[name]
