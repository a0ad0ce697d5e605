import ast

import pytest

from dpdoctor.reports.folding import folded


@pytest.mark.parametrize("width", [30, 45, 76])
@pytest.mark.parametrize(
    "line",
    [
        "return torch.where(count > 0, loss * count, 0).reshape(1), count.reshape(1), other.reshape(1)",
        """log("a # b, (c", 'it\\'s ) fine', level=max(first_level, second_level))  # and a comment, long too""",
        "# Only a comment, which goes on for longer than any of the widths that are tried here.",
    ],
)
def test_a_folded_line_means_the_same_when_pasted(line, width):
    lines = folded(f"    {line}", width)
    pasted, whole = (ast.dump(ast.parse("def f():\n    pass\n" + text)) for text in ("\n".join(lines), f"    {line}"))
    assert pasted == whole and len(lines) > 1
    assert max(map(len, lines)) <= max(width, 40)
    assert line.rpartition("# ")[2].split()[-1] in " ".join(lines)
