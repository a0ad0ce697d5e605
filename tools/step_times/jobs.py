"""The scripts that are timed, as command lines from the repository's root."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(__file__).with_name("data")

CASES = [
    "tests/cases/tiny_model.py --steps 40",
    "tests/cases/big_classifier.py --steps 10",
    "tests/cases/speech_gru.py --steps 8",
    "tests/cases/resnet.py --steps 6",
    "tests/cases/resnet.py --amp --steps 8",
    "tests/cases/resnet.py --batch 16 --steps 10",
    "tests/cases/language_model.py --steps 10",
    "tests/cases/wide_mlp.py --steps 10",
    "tests/cases/video_inputs.py --steps 10",
    "tests/cases/depth_two_models.py --wrap together --steps 10",
    "tests/cases/kept_outputs.py --keep host --steps 10",
    "tests/cases/experts.py",
    "tests/cases/pitfalls/frozen_backbone.py",
]
OTHERS = [f"tools/step_times/networks.py {name}" for name in ("vgg", "mobile", "lstm", "cell", "encoder", "narrow")]
