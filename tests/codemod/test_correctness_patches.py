"""With the patch, several GPUs compute what one did without it."""

import pytest

from tests.codemod.workshop import Workshop, assert_same


def returning(result):
    return f"""
    class Net(nn.Module):
        def __init__(self, reduction="mean"):
            super().__init__()
            self.net, self.reduction = net, reduction

        def forward(self, x, labels):
            out = self.net(x)
            return {result}

    model = nn.DataParallel(Net())
    x, y, padded = x.cuda(), y.cuda(), padded.cuda()
    """


VECTORS = {
    "mean": returning("F.cross_entropy(out, labels)") + "loss = model(x, y)\n    loss.backward()",
    "sum": returning('F.cross_entropy(out, labels, reduction="sum")') + "model(x, y).backward()",
    "padded": returning("F.cross_entropy(out, labels, ignore_index=0)") + "model(x, labels=padded).backward()",
    "labels_optional": returning("out if labels is None else F.cross_entropy(out, labels)") + "model(x, y).backward()",
    "with_a_count": returning("out.square().mean(), (out.argmax(1) == labels).sum()")
    + "loss, right = model(x, y)\n    loss.backward()\n    said = right.item()",
    "dict_of_losses": returning('{"a": out.square().mean(), "b": out.abs().mean()}')
    + "losses = model(x, y)\n    sum(losses.values()).backward()",
}
BY_FLAG = (
    returning("F.cross_entropy(out, labels, reduction=self.reduction)")
    + 'model = nn.DataParallel(Net("sum" if len(x) < 100 else "mean"))\n    model(x, y).backward()'
)

OWN_CLASS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            '''Scores.'''
            return self.net(x)  # no softmax

    model = nn.DataParallel(Net())
"""
USE = """
    with torch.autocast("cuda", dtype={}):
        out = model(x)
    loss = out.float().square().mean()
    loss.backward()
    said = out.dtype, model(x).dtype
"""
AUTOCAST = {
    "own_class": OWN_CLASS + USE.format("torch.bfloat16"),
    "torchs_class": USE.format("torch.bfloat16"),
    "type_by_flag": OWN_CLASS + USE.format("torch.bfloat16 if len(x) < 100 else torch.float16"),
}


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    vectors = VECTORS | {"by_flag": BY_FLAG}
    rules = dict.fromkeys(vectors, "loss-is-a-vector") | dict.fromkeys(AUTOCAST, "autocast-dtype-lost")
    return Workshop(tmp_path_factory.mktemp("correctness"), rules, vectors | AUTOCAST)


@pytest.mark.parametrize("name", VECTORS)
def test_the_joined_loss_is_one_gpus(workshop, name):
    assert workshop.doubts[name] is None
    assert_same(workshop.left(name, patched=False, gpus=1), workshop.left(name, patched=True))


def test_a_reduction_chosen_by_a_flag_makes_the_patch_unsafe(workshop):
    assert "can choose another" in workshop.doubts["by_flag"]


@pytest.mark.parametrize("name", AUTOCAST)
def test_replicas_compute_in_bfloat16_only_where_it_was_asked_for(workshop, name):
    assert workshop.doubts[name] is None
    one, patched = workshop.left(name, patched=False, gpus=1), workshop.left(name, patched=True)
    assert patched["said"] == one["said"] == "(torch.bfloat16, torch.float32)"
    assert patched["numbers"] == pytest.approx(one["numbers"], abs=2e-3)
    assert patched["keys"] == one["keys"]


def test_the_type_is_read_at_each_call_and_never_written_into_the_patch(workshop):
    assert "model = AutocastDataParallel(Net())" in workshop.text("own_class")
    assert workshop.text("own_class").count("bfloat16") == 1
