"""Small training scripts: those that deserve each change, and those that tempt a wrong one.

Each has a loader of 16, 16 and 11 rows. What it appends to `said` must not change.
"""

import textwrap

from dpdoctor.changes.catalog import Accumulation, Bf16, Checkpointing, Fp16

_PRELUDE = """
import random

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 512), nn.Linear(512, 4)

    def forward(self, x):
        return x + self.down({inner})

def build(block=Block):
    return nn.Sequential(block(), block(), block(), nn.Linear(4, 5)).cuda()

said = []
data = torch.utils.data.TensorDataset(torch.randn(43, 4), torch.randint(5, (43,)))
loader = torch.utils.data.DataLoader(data, 16)
model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
criterion = nn.CrossEntropyLoss()
"""
_LOOP = """
for x, y in loader:
    x, y = x.cuda(), y.cuda()
"""
_PLAIN = """
optimizer.zero_grad()
out = model(x)
loss = criterion(out, y)
loss.backward()
optimizer.step()
said += [loss.item(), out.argmax(1).eq(y).sum().item(), len(x)]
"""
_STEP = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()\nsaid.append(loss.item())\n"
PARALLEL = "nn.DataParallel(build())"


def script(step=_PLAIN, model="build()", inner="torch.tanh(self.up(x))", before="", whole=None):
    loop = whole or _LOOP + textwrap.indent(textwrap.dedent(step), "    ")
    head, tail = _PRELUDE.format(model=model, inner=inner).split("said = []")
    return f"{head}{textwrap.dedent(before)}\nsaid = []{tail}{textwrap.dedent(loop)}"


def loss_of(code, **options):
    return script(f"{textwrap.dedent(code)}\n{_STEP}", **options)


ACCUMULATE = [Accumulation(3)]

# They must leave the same weights and log the same.
EXACT = {
    "parallel": (script(model=PARALLEL), [Accumulation(3), Checkpointing()]),
    "dropout": (script(model=PARALLEL, inner="F.dropout(torch.tanh(self.up(x)), 0.5)"), [Checkpointing()]),
    "sequentials": (
        script(model="build(lambda: nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 4)))"),
        [Checkpointing()],
    ),
    "library_block": (
        script(model="nn.DataParallel(build(lambda: nn.TransformerEncoderLayer(4, 1, 512, 0.0)))"),
        [Checkpointing()],
    ),
    "summed": (loss_of("loss = F.cross_entropy(model(x), y, reduction='sum')"), ACCUMULATE),
    "smoothed": (loss_of("loss = F.cross_entropy(model(x), y, label_smoothing=0.2)"), ACCUMULATE),
    "by_length": (loss_of("loss = model(x).pow(2).sum() / len(x)"), ACCUMULATE),
    # The first micro-batch has no target that counts.
    "padded": (loss_of("y[:7] = 0\nloss = F.cross_entropy(model(x), y, ignore_index=0)"), ACCUMULATE),
    "terms": (
        loss_of("""
            out = model(x)
            said.append(out.max().item())
            size = out.pow(2).mean()
            loss = criterion(out, y) + 0.1 * size
            said.append(size.item())"""),
        ACCUMULATE,
    ),
    "mixed_branches": (
        loss_of("""
            if len(said) == 1:
                other = y.flip(0)
                out = model(x)
                loss = 0.3 * criterion(out, y) + 0.7 * criterion(out, other)
            elif len(said) < 9:
                loss = criterion(model(x), y)
            else:
                loss = model(x).sum()"""),
        ACCUMULATE,
    ),
    "patched_before": (
        script(
            """
            optimizer.zero_grad()
            for rows, share in micro_batches(len(x), 2):
                (criterion(model(x[rows]), y[rows]) * share).backward()
            optimizer.step()""",
            before="""
            def micro_batches(size, count):
                '''Yields the rows of each micro-batch, and their share of the batch.'''
                for part in range(count):
                    start, end = size * part // count, size * (part + 1) // count
                    yield slice(start, end), (end - start) / size
            """,
        ),
        ACCUMULATE,
    ),
    "in_a_dict": (loss_of("batch = {'x': x, 'y': y}\nloss = criterion(model(batch['x']), batch['y'])"), ACCUMULATE),
    "one_line": (
        script("optimizer.zero_grad()\ncriterion(model(x), y).backward()\noptimizer.step()\nsaid.append(len(y))"),
        ACCUMULATE,
    ),
    "phases": (
        script(
            whole="""
            def run(phase):
                for x, y in loader:
                    with torch.set_grad_enabled(phase == "train"):
                        out = model(x.cuda())
                        loss = criterion(out, y.cuda())
                        if phase == "train":
                            optimizer.zero_grad()
                            loss.backward()
                            optimizer.step()
                    said.append(loss.item() * len(out))

            run("train")
            run("test")
            """
        ),
        ACCUMULATE,
    ),
    "trainer_class": (
        script(
            whole="""
            class Trainer:
                def __init__(self):
                    self.model, self.optimizer = model, optimizer
                    self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

                def compute(self, x, y):
                    out = self.model(x)
                    return criterion(out, y), out

                def step(self, x, y):
                    loss, out = self.compute(x, y)
                    self.optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
                    self.optimizer.step()
                    self.scheduler.step()
                    said.extend([loss.item(), out.std().item(), self.scheduler.last_epoch])

            trainer = Trainer()
            for x, y in loader:
                trainer.step(x.cuda(), y.cuda())
            """
        ),
        [Accumulation(3), Checkpointing()],
    ),
}

_NUMPY = _PLAIN + "said.append(float(out.detach().cpu().numpy().std()))"
_IN_A_FUNCTION = textwrap.indent(_LOOP + textwrap.indent(_PLAIN, "    "), "    ")
_TYPED = "(kinds.add(self.up(x).dtype), torch.tanh(self.up(x)))[1]"

# They must leave nearly the same.
ROUNDED = {
    "bf16_everything": (
        script(_NUMPY + "\nassert len(kinds) == 1 and torch.half not in kinds", PARALLEL, _TYPED, "kinds = set()"),
        [Checkpointing(), Accumulation(2), Bf16()],
    ),
    "bf16_one_line": (EXACT["one_line"][0], [Bf16(), Accumulation(2)]),
    "fp16_clipped": (EXACT["trainer_class"][0], [Fp16(), Accumulation(2)]),
    "fp16_given_optimizer": (
        script(whole=f"def train(model, optimizer, said):{_IN_A_FUNCTION}\ntrain(model, optimizer, said)"),
        [Fp16()],
    ),
}

# With words of the reason.
REFUSED = {
    "contrastive": (
        loss_of("z = model(x)\nloss = F.cross_entropy(z @ z.T, torch.arange(len(z)).cuda())"),
        ACCUMULATE,
        "compares samples",
    ),
    "dice": (
        loss_of("p = model(x).sigmoid()\nloss = 1 - (p * y[:, None]).sum() / p.sum()"),
        ACCUMULATE,
        "no plain mean or sum",
    ),
    "class_weights": (
        loss_of("loss = F.cross_entropy(model(x), y, weight=torch.arange(1.0, 6).cuda())"),
        ACCUMULATE,
        "no plain mean or sum",
    ),
    "mean_and_sum": (
        loss_of("out = model(x)\nloss = criterion(out, y) + 1e-7 * out.pow(2).sum()"),
        ACCUMULATE,
        "no plain mean or sum",
    ),
    "whole_size": (loss_of("n = x.size(0)\nloss = model(x).pow(2).sum() / n"), ACCUMULATE, "size of the whole batch"),
    "shuffled_inside": (
        loss_of("out = model(x)\nloss = criterion(out, y.roll(1))"),
        ACCUMULATE,
        "compares samples",
    ),
    "ranking": (loss_of("s = model(x)[:, 0]\nloss = (s[:, None] - s).relu().mean()"), ACCUMULATE, "compares samples"),
    "centred": (
        loss_of("out = model(x)\nloss = (out[:, 0] * (y - y.float().mean())).mean()"),
        ACCUMULATE,
        "compares samples",
    ),
    "skips_nan": (
        loss_of("loss = criterion(model(x), y)\nif loss.isnan():\n    continue"),
        ACCUMULATE,
        "can skip the backward pass",
    ),
    "bce": (loss_of("loss = F.binary_cross_entropy(model(x).sigmoid()[:, 0], y / 4)"), [Bf16()], "BCEWithLogitsLoss"),
    "fft": (script(inner="torch.fft.fft(self.up(x)).real"), [Bf16()], "Call .float() on its input"),
    "has_autocast": (
        loss_of("with torch.autocast('cuda'):\n    loss = criterion(model(x), y)"),
        [Bf16()],
        "already computes in half precision",
    ),
    "python_random": (script(inner="torch.tanh(self.up(x)) * random.random()"), [Checkpointing()], "Python's or NumPy"),
    "in_place": (script(inner="torch.tanh(self.up(x.mul_(0.9)))"), [Checkpointing()], "changes its input in place"),
    "counts_calls": (
        script(inner="torch.tanh(self.up(x)) * (setattr(self, 'n', getattr(self, 'n', 0) + 1) or self.n)"),
        [Checkpointing()],
        "keeps state",
    ),
    "checkpoints": (
        loss_of("loss = criterion(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), y)"),
        [Checkpointing()],
        "already checkpoints",
    ),
}
