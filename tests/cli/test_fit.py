import json

from tests.support import CASES, dpdoctor, write_script

FIT = ("fit", "--gpus", 4, "--gpu-model", "h200", "--json", "-")


def test_the_largest_batch_is_the_one_found_on_a_real_gpu():
    done = dpdoctor(*FIT, "--gpu-memory", "10GiB", CASES / "language_model.py", "--batch", "{batch}")
    result = json.loads(done.stdout)
    assert (done.returncode, result["batch"], result["run"]["script"]["error"]) == (0, 72, None)
    assert len(result["trials"]) <= 5
    # With the loss inside, an H200 took 280.
    assert 250 < result["cured_batch"] < 350
    assert "GPU 0 limits it" in done.stderr


def test_a_model_that_does_not_fit_at_all(tmp_path):
    write_script(tmp_path, "nn.DataParallel(nn.Linear(4096, 4096)).cuda()")
    done = dpdoctor(*FIT, "--gpu-memory", "32MiB", "train.py", "--batch={batch}", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["batch"]) == (3, None)
    assert "Not even one sample a GPU fits" in done.stderr


def test_another_failure_stops_the_search_with_that_error(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError('no such data set')")
    done = dpdoctor(*FIT, "train.py", "{batch}", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["trials"]) == (3, [])
    assert "KeyError: 'no such data set'" in done.stderr


def test_without_a_place_for_the_batch_nothing_runs():
    done = dpdoctor("fit", CASES / "tiny_model.py")
    assert done.returncode == 2 and "{batch}" in done.stderr


def test_a_batch_that_the_data_set_cannot_fill_does_not_count_as_fitting(tmp_path):
    source = """
        import sys
        model = nn.DataParallel(nn.Linear(8, 8)).cuda()
        for x in torch.utils.data.DataLoader(torch.randn(8, 8), int(sys.argv[1]), drop_last=True):
            model(x).sum().backward()
    """
    write_script(tmp_path, source)
    done = dpdoctor(*FIT, "--gpu-memory", "200MiB", "train.py", "{batch}", cwd=tmp_path)
    assert json.loads(done.stdout)["batch"] == 8
    assert "data set may be too small" in " ".join(done.stderr.split())


def test_the_scripts_own_complaint_is_shown_although_its_output_is_hidden(tmp_path):
    (tmp_path / "train.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\n")
    done = dpdoctor(*FIT, "train.py", "--batchsize", "{batch}", cwd=tmp_path)
    assert done.returncode == 3 and "unrecognized arguments: --batchsize 8" in " ".join(done.stderr.split())
