"""The loss moves inside exactly, or not at all."""

import pytest

from tests.codemod.workshop import Workshop, assert_same

EXTRA_TERM = "loss = loss + out.sigmoid().sum() / out.abs().sum()"
FOCAL = f"""
    class Focal(nn.Module):
        def __init__(self, extra=0):
            super().__init__()
            self.extra = extra

        def forward(self, out, y):
            ce = F.cross_entropy(out, y, reduction="none")
            loss = ((1 - (-ce).exp()) ** 2 * ce).mean()
            if self.extra:
                {EXTRA_TERM}
            return loss
"""

EXACT = {
    "functional": """
        out = model(x)  # scores
        # The usual loss.
        loss = F.cross_entropy(out, y.cuda())
        loss.backward()
        del out, x
    """,
    "weights_and_padding": """
        loss = F.cross_entropy(model(x), padded.cuda(), weight=weights, ignore_index=0, label_smoothing=0.1)
        loss.backward()
    """,
    "class_of_no_weight": """
        criterion = nn.CrossEntropyLoss(weights)
        loss = criterion(model(x), padded.cuda())
        loss.backward()
        said = criterion.reduction
    """,
    "criterion_as_argument": """
        def train(model, criterion, batches):
            for x, y in batches:
                out = model(x.cuda())
                y = y.cuda()
                loss = criterion(out.log_softmax(1), y)
                loss.backward()
            return loss

        loss = train(model, nn.NLLLoss(ignore_index=0), [(x, padded)])
    """,
    "trainer": """
        class Trainer:
            def __init__(self):
                self.model, self.criterion = model, nn.MSELoss()

            def step(self, batch):
                return 2 * self.criterion(self.model(batch["x"]), batch["y"].cuda())

        loss = Trainer().step({"x": x, "y": torch.randn(11, 5)})
        loss.backward()
    """,
    "flat_mask": """
        x, y = torch.randn(11, 3, 4), torch.randint(5, (11, 3)).cuda()
        out = model(x)
        each = F.cross_entropy(out.view(33, 5), y.view(-1), reduction="none")
        mask = (y > 1).view(-1)
        loss = (each * mask).sum() / mask.sum()
        loss.backward()
    """,
    "selected_rows": """
        keep = padded.cuda() > 0
        loss = model(x)[keep].square().mean().sqrt()
        loss.backward()
    """,
    "two_terms_and_a_penalty": """
        with torch.autocast("cuda", enabled=False):
            out = model(x)
        class_loss = F.cross_entropy(out, padded.cuda(), ignore_index=0)
        soft_loss = F.kl_div(out.log_softmax(1), torch.full((11, 5), 0.2).cuda(), reduction="batchmean")
        loss = class_loss + 0.3 * soft_loss + sum(p.square().sum() for p in model.parameters())
        loss.backward()
    """,
    "ratio_of_sums": """
        p = model(x).sigmoid()
        t = F.one_hot(y, 5).cuda()
        loss = 1 - 2 * (p * t).sum() / (p.sum() + t.sum())
        loss.backward()
    """,
    "soft_targets": """
        loss = F.cross_entropy(model(x), torch.rand(11, 5).softmax(1).cuda())
        loss.backward()
    """,
    "own_module": FOCAL.replace("if self.extra:", "if self.extra < 0:").replace(EXTRA_TERM, "raise ValueError")
    + """
    criterion = Focal()
    loss = criterion(model(x), y.cuda())
    loss.backward()
    """,
    "own_function_with_padding": """
        def criterion(out, y):
            return F.cross_entropy(out, y, ignore_index=0)

        loss = criterion(model(x), padded.cuda())
        loss.backward()
    """,
    "time_major": """
        model = nn.DataParallel(net, dim=1)
        x, y = torch.randn(3, 11, 4), torch.randint(5, (3, 11))
        loss = F.cross_entropy(model(x).flatten(0, 1), y.cuda().flatten(), ignore_index=0)
        loss.backward()
    """,
    "wrapped_on_condition": """
        model = net
        if torch.cuda.device_count() > 1:
            model = nn.DataParallel(net)
        loss = F.cross_entropy(model(x.cuda()), y.cuda())
        loss.backward()
    """,
    "name_used_again": """
        out = model(x)
        loss = F.cross_entropy(out, y.cuda())
        loss.backward()
        out = net(x.cuda())
        said = out.argmax(1).tolist()
    """,
    "targets_masked_after_the_call": """
        y = y.cuda()
        out = model(x)
        y[:3] = -100
        loss = F.cross_entropy(out, y)
        loss.backward()
    """,
    "statistic_of_the_targets": """
        mask = (padded > 0).float().cuda()
        loss = (F.cross_entropy(model(x), y.cuda(), reduction="none") * mask / (mask.mean() + 1)).mean()
        loss.backward()
    """,
    "targets_flattened_before": """
        x, y = torch.randn(11, 3, 4), torch.randint(5, (11, 3)).cuda()
        y = y.view(-1)
        loss = F.cross_entropy(model(x).view(-1, 5), y)
        loss.backward()
    """,
    "also_given_the_bare_model": """
        def run(model):
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()

        run(model)
        run(model.module)
    """,
    "criterion_by_flag": """
        criterion = nn.CrossEntropyLoss() if len(x) < 100 else nn.MultiMarginLoss()
        criterion(model(x), y.cuda()).backward()
    """,
    "mask_that_is_cast": """
        keep = torch.arange(11) % 3
        out = model(x)
        loss = F.cross_entropy(out[keep.cuda().to(torch.bool)], y.cuda()[keep.cuda().to(torch.bool)])
        loss.backward()
    """,
    "forward_called_by_name": """
        out = model.forward(x)
        F.cross_entropy(out, y.cuda()).backward()
    """,
    "metric": """
        out = model(x)
        loss = F.cross_entropy(out, y.cuda())
        loss.backward()
        _, predicted = torch.max(out.data, 1)
        said = predicted.eq(y.cuda()).sum().item(), predicted.tolist()
    """,
    "metrics_now_and_then": """
        for step in STEPS:
            out = model(x)
            right = (out.argmax(dim=-1) == y.cuda()).float().mean()
            F.cross_entropy(out, y.cuda()).backward()
            if (step + 1) % 4 == 0:
                with torch.no_grad():
                    best, classes = out.softmax(1).topk(2)
                    said = right.item(), best.requires_grad, classes.tolist(), (out.sigmoid() > 0.5).tolist()
    """,
    "metric_across_the_batch": """
        out = model(x)
        F.cross_entropy(out, y.cuda()).backward()
        said = out.argmax(0).tolist()
        del out
    """,
    "metric_that_needs_its_condition": """
        out = model(x)
        F.cross_entropy(out, y.cuda()).backward()
        if len(weights) >= 10:
            said = out.topk(10, 1)[1].tolist()
    """,
    "plain_choices_before_the_loss": """
        out = model(x)
        first = -1 if len(x) > 100 else 0
        if len(x) > 100:
            y = y.long()
        F.cross_entropy(out[:, first:], y.cuda()).backward()
    """,
    "metric_in_a_function": """
        def accuracy(output, target, k):
            return output.topk(k, 1, True, True)[1].eq(target[:, None]).sum().item()

        out = model(x)
        said = accuracy(out.data, y.cuda(), 2)
        F.cross_entropy(out, y.cuda()).backward()
    """,
    "second_loss_later": """
        for step in STEPS:
            out = model(x)
            loss = F.cross_entropy(out, y.cuda())
            if step == 2:
                loss = loss + out.std(0).mean()
            loss.backward()
    """,
    "step_returns_its_outputs": """
        class Trainer:
            def __init__(self, model):
                self.model, self.criterion = model, nn.CrossEntropyLoss()

            def compute_loss(self, out, y):
                return self.criterion(out, y)

            def step(self, x, y):
                out = self.model(x)
                loss = self.compute_loss(out, y)
                return loss, out

        loss, out = Trainer(model).step(x, y.cuda())
        loss.backward()
        said = out.argmax(1).tolist()
    """,
    "loss_by_branch": """
        for step in STEPS:
            kind = ["ce", "margin", "none", "ce"][step]
            out = model(x)
            y = y.cuda()
            # Choose.
            if kind == "margin":
                loss = F.multi_margin_loss(out, y)
            elif kind == "ce":
                scores = out / 2
                loss = 0.9 * F.cross_entropy(scores, y)
            else:
                loss = out.std()
            loss.backward()
            said = out.argmax(1).tolist()
    """,
    "own_criterion_by_flag": FOCAL
    + """
    for step in STEPS:
        criterion = Focal(extra=step == 2) if step < 3 else nn.MultiMarginLoss()
        criterion(model(x), y.cuda()).backward()
    """,
    "settings_as_arguments": """
        def total(out, y, pad, reduction="mean"):
            if out.dim() > 2:
                out, y = out.flatten(0, 1), y.flatten()
            loss = F.cross_entropy(out, y, ignore_index=pad)
            if reduction == "none":
                return out
            elif reduction == "mean":
                return loss
            return loss * 2

        for step in STEPS:
            pad = step // 2
            total(model(x), padded.cuda(), pad).backward()
    """,
    "beside_code_that_cannot_matter": """
        class Meter:
            def reset(self):
                self.mean = 0

            def update(self, value):
                self.mean += value

        def summary(module):
            module.register_forward_hook(print)
            module.weight = module.weight.half()

        def own(out, y):
            return F.cross_entropy(out, y, reduction="none").mean()

        meter = Meter()
        if len(x) > 100:
            model.half()
            net.register_forward_hook(print)
        own(model(x), y.cuda()).backward()
    """,
    "criterion_changes": """
        criterion = nn.CrossEntropyLoss()
        for step in range(2):
            loss = criterion(model(x), padded.cuda())
            loss.backward()
            criterion = nn.CrossEntropyLoss(weights)
    """,
}

REFUSED = {
    "changed_before_the_loss": ("feed other code", """
        def hide(out):
            out[:, 0] = -9

        out = model(x)
        if len(x) > 100:
            hide(out)
        F.cross_entropy(out, y.cuda()).backward()
    """),
    "gradient_of_the_outputs": ("feed other code", """
        out = model(x)
        loss = F.cross_entropy(out, y.cuda())
        if len(x) > 100:
            out.register_hook(print)
        loss.backward()
    """),
    "read_by_a_function": ("feed other code", """
        def show():
            print(f"{out.shape}")

        out = model(x)
        F.cross_entropy(out, y.cuda()).backward()
    """),
    "kept_on_an_object": ("feed other code", """
        net.last = model(x)
        F.cross_entropy(net.last, y.cuda()).backward()
    """),
    "read_by_name": ("any variable", """
        out = model(x)
        F.cross_entropy(out, y.cuda()).backward()
        "{out}".format(**locals())
    """),
    "returned": ("leave their function", """
        def predict():
            return model(x)

        F.cross_entropy(predict(), y.cuda()).backward()
    """),
    "whole_batch_figure": ("whole batch", """
        out = model(x)
        F.cross_entropy(out - out.mean(), y.cuda()).backward()
    """),
    "figure_on_its_own_line": ("between the call and its loss", """
        out = model(x)
        scale = out.abs().mean()
        F.cross_entropy(out / scale, y.cuda()).backward()
    """),
    "not_a_sum": ("not a mean or a sum", """
        model(x).std().backward()
    """),
    "criterion_counts": ("keeps or reports", """
        class Counting(nn.Module):
            def forward(self, out, y):
                self.last = out.detach()
                return F.cross_entropy(out, y)

        criterion = Counting()
        criterion(model(x), y.cuda()).backward()
    """),
    "hooked_wrapper": ("hooks", """
        model.register_forward_hook(lambda module, args, out: out * 2)
        F.cross_entropy(model(x), y.cuda()).backward()
    """),
}  # fmt: skip

UNSAFE = {
    "term_by_flag": (f"(`{EXTRA_TERM}`) did not run", FOCAL.replace("self.extra:", "any([self.extra]):") + """
    criterion = Focal(extra=len(x) > 100)
    criterion(model(x), y.cuda()).backward()
    """),
    "dice_over_the_batch": ("not a plain mean", """
        def criterion(out, y):
            dice = (out.softmax(1) * F.one_hot(y, 5)).sum(0) / out.softmax(1).sum(0)
            return F.cross_entropy(out, y) - 1e-6 * dice.mean()

        criterion(model(x), y.cuda()).backward()
    """),
    "weights_by_flag": ("(`weights`) did not run", """
        balance = weights if len(x) > 100 else None

        def criterion(out, y):
            return F.cross_entropy(out, y, weight=balance)

        criterion(model(x), y.cuda()).backward()
    """),
    "mask_that_is_full_so_far": ("not a plain mean", """
        def criterion(out, y):
            return (F.cross_entropy(out, y, reduction="none") * (y > 0)).sum() / (y > 0).sum()

        criterion(model(x), y.cuda()).backward()
    """),
}  # fmt: skip


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    scripts = EXACT | {name: script for name, (_, script) in (REFUSED | UNSAFE).items()}
    return Workshop(tmp_path_factory.mktemp("losses"), dict.fromkeys(scripts, "loss-on-output-device"), scripts)


@pytest.mark.parametrize("name", EXACT)
def test_the_moved_loss_and_its_gradients_are_the_scripts_own(workshop, name):
    assert "class ModelWithLoss" in workshop.text(name) and "dpdoctor" not in workshop.text(name)
    assert workshop.doubts[name] is None
    assert_same(workshop.left(name, patched=False), workshop.left(name, patched=True))


def test_only_a_metric_that_works_within_each_sample_is_reduced_in_the_replicas(workshop):
    assert "sums, counts, (_, predicted) = wrap_like(" in workshop.text("metric")
    assert "sums, counts, predictions, predictions2, predictions3 = " in workshop.text("metrics_now_and_then")
    assert "sums, counts, out = wrap_like(" in workshop.text("metric_across_the_batch")


def test_a_script_that_wraps_only_several_gpus_still_runs_on_one(workshop):
    on_one = workshop.left("wrapped_on_condition", patched=True, gpus=1)
    assert on_one["numbers"] == pytest.approx(workshop.left("wrapped_on_condition", False)["numbers"], abs=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_a_tempting_loss_is_left_alone(workshop, name):
    assert REFUSED[name][0] in workshop.refusals[name]


@pytest.mark.parametrize("name", UNSAFE)
def test_a_patch_that_suits_only_this_run_is_unsafe(workshop, name):
    assert UNSAFE[name][0] in workshop.doubts[name]


def test_the_patch_reads_as_written_by_hand(workshop):
    text = workshop.text("functional")
    assert text[text.index("class ") : text.index("def is_plain")] == '''\
class ModelWithLoss(nn.Module):
    """Computes the loss on each GPU, so that the outputs are not gathered on one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        out = self.model(x)  # scores
        loss = F.cross_entropy(out, y, reduction="sum")
        count = count_targets(y)
        return loss.reshape(1), count.reshape(1)


'''  # fmt: skip
    assert text[text.index("if is_plain") :] == """\
if is_plain(model, nn.DataParallel, dim=0):
    sums, counts = wrap_like(model, ModelWithLoss(model.module))(x, y.cuda())
    loss = sums.sum() / counts.sum()
else:
    out = model(x)  # scores
    # The usual loss.
    loss = F.cross_entropy(out, y.cuda())
loss.backward()
del x
"""  # fmt: skip
