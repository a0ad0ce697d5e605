"""Setting a keyword in the call that configures a framework."""

import pytest

from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source

IMPORTS = """\
import lightning as L
import transformers
from transformers import Seq2SeqTrainingArguments as Arguments, Trainer
from trl import SFTConfig
"""


def edited(code, framework="trainer"):
    source, call = settings_call([Source("/a.py", "a.py", (IMPORTS + code).encode())], framework)
    edit = Edit(source)
    set_arguments(edit, call, a="1", b="2")
    return edit.result()["/a.py"].decode().removeprefix(IMPORTS)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Trainer(args=Arguments('out'))", "Trainer(args=Arguments('out', a=1, b=2))"),
        ("transformers.TrainingArguments(b=x.b, c=3)", "transformers.TrainingArguments(b=2, c=3, a=1)"),
        ("SFTConfig(\n    c=3,\n    d=4,\n)", "SFTConfig(\n    c=3,\n    d=4,\n    a=1,\n    b=2,\n)"),
        ("k = dict(c=3)\nArguments(**k)", "k = dict(c=3)\nArguments(**k, a=1, b=2)"),
        ("class Mine(Arguments): c = 3\nMine()", "class Mine(Arguments): c = 3\nMine(a=1, b=2)"),
    ],
)
def test_keywords_are_set_in_the_calls_own_layout(old, new):
    assert edited(old) == new


def test_lightnings_trainer_is_told_from_hugging_faces():
    assert edited("Trainer()\nL.Trainer()", "lightning") == "Trainer()\nL.Trainer(a=1, b=2)"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("transformers.HfArgumentParser(Arguments)", "does not call TrainingArguments itself"),
        ("Arguments()\nSFTConfig()", "more than once, at a.py:5 and a.py:6"),
        ("Arguments(**config)", "may get `a`"),
        ("k = {'b': 0}\nArguments(**k)", "may get `b`"),
        ("k = {}\nk.update(more)\nArguments(**k)", "may get `a`"),
        ("Arguments('out', True)", "may get `a`"),
    ],
)
def test_a_keyword_that_may_come_from_elsewhere_is_refused(code, reason):
    with pytest.raises(NoPatch, match=reason):
        edited(code)
