"""A framework's accumulation is refused where the script depends on the size or the number of the batches."""

import pytest

from dpdoctor.changes.batch_counts import check_lightnings_script, check_trainers_script
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name

_LIGHTNING = "train, held_out = DataLoader(a, 64), others()\n"
_TRAINER = "args = parse()\nsettings = TrainingArguments(per_device_train_batch_size=args.train_batch_size)\n"


def check(text):
    source = Source("train.py", "train.py", text.encode())
    (call,) = [call for call in source.calls if last_name(call) in ("DataLoader", "TrainingArguments")]
    (check_lightnings_script if last_name(call) == "DataLoader" else check_trainers_script)([source], source, call)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{_LIGHTNING}OneCycleLR(steps_per_epoch=len(train))", r"train.py:2 uses len\(train\)"),
        ("def make():\n    return DataLoader(a, 64)\nself.data = make()\nn = len(self.data)", r"len\(self.data\)"),
        (f"{_LIGHTNING}n = len(self.trainer.datamodule.train_dataloader())", "train_dataloader"),
        (f"{_LIGHTNING}n = trainer.num_training_batches", "num_training_batches"),
        (f"{_LIGHTNING}def on_train_batch_end(self):\n    self.ema.update()", "for each micro-batch"),
        (f"{_TRAINER}steps = n // settings.per_device_train_batch_size", "train.py:3 uses settings.per_device"),
        (f"{_TRAINER}def get_train_dataloader(self):\n    return Loader(a, 32)", "a batch size of its own"),
    ],
)
def test_a_script_that_counts_batches_is_refused(text, reason):
    with pytest.raises(NoPatch, match=reason):
        check(text)


def test_other_lengths_and_settings_are_no_reason_to_refuse():
    assert check(f"{_LIGHTNING}print(len(train))\nn = len(train.dataset) + len(held_out) + len(val_loader)") is None
    assert check(f"{_TRAINER}lr = 1e-5 * args.train_batch_size") is None
    assert check(f"{_TRAINER}whole = settings.train_batch_size * settings.gradient_accumulation_steps") is None
    assert check(f"{_TRAINER}def get_train_dataloader(self):\n    return Loader(a, self._train_batch_size)") is None
