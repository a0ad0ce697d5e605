import pytest

from tests.support import SAMPLES, finding, line_of, peaks, profile_file, write_script

SAMPLE = SAMPLES / "wrap_features.py"


@pytest.fixture(scope="module")
def whole():
    return profile_file(SAMPLE, "--wrap", "all", "--steps", 3, gpus=2, link="pcie4")


def test_wrapping_everything_is_diagnosed(whole):
    found = finding(whole, "large-linear")
    assert (found.severity, found.line) == ("warning", line_of(SAMPLE, "model = nn.DataParallel(model)"))
    assert "Wrap only `features`" in found.fix


def test_an_sxm_model_has_nvlink_and_so_no_warning():
    run = profile_file(SAMPLE, "--wrap", "all", "--steps", 3, gpus=2, gpu_model="h100")
    found = finding(run, "large-linear")
    assert (run.script.error, run.setup.link) == (None, "nvlink")
    assert found is None or found.severity == "note"


def test_wrapping_the_features_leaves_no_warning(whole):
    cured = profile_file(SAMPLE, "--wrap", "features", "--steps", 3, gpus=2, link="pcie4")
    assert cured.script.error is None
    assert not [found.rule for found in cured.findings if found.severity != "note" and "pipeline" not in found.rule]
    assert peaks(cured)[1] < peaks(whole)[1]


def test_gradients_equal_one_gpus(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import runpy, sys

        main = runpy.run_path({str(SAMPLE)!r})["main"]

        def gradients(wrap):
            sys.argv[1:] = ["--wrap", wrap, "--width", "2", "--batch", "5", "--steps", "1"]
            return [parameter.grad.cpu() for parameter in main().parameters()]

        expected = gradients("nothing")
        assert all(gradient.abs().max() > 0 for gradient in expected)
        for wrap in ("all", "features"):
            torch.testing.assert_close(gradients(wrap), expected, rtol=1e-4, atol=1e-7)
        """,
    )
    run = profile_file(script, gpus=2, real_values=True)
    assert (run.script.ending, run.script.error) == ("finished", None)
    assert [wrapper.calls for wrapper in run.processes[0].wrappers] == [1, 1]
