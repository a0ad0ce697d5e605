import pytest


@pytest.mark.parametrize("sandbox", ["overlay", "landlock"], indirect=True)
def test_torch_safetensors_and_numpy(sandbox):
    """One script, because importing torch takes most of the time."""
    pytest.importorskip("safetensors")
    import torch
    from safetensors.torch import save_file

    torch.save(torch.zeros(2), sandbox.project / "real.pt")
    save_file({"w": torch.zeros(2)}, sandbox.project / "real.safetensors")
    (sandbox.base / "served").write_text("weights")
    sandbox.run(
        """
        import os, warnings
        from pathlib import Path
        import numpy as np, safetensors.numpy, safetensors.torch, torch
        warnings.simplefilter("ignore")
        ones = torch.ones(2)
        os.mkdir("new")

        for path in ("runs/best.pt", Path("new/model.pt"), "new/modèle.pt"):
            torch.save(ones, path)
            assert torch.load(path).equal(ones) and torch.load(str(path), mmap=True).equal(ones)
        torch.save(ones, "log.txt", _use_new_zipfile_serialization=False)
        try:
            torch.save(ones, "missing/model.pt")
            raise SystemExit("saved without a folder")
        except RuntimeError as error:
            assert "missing does not exist" in str(error)

        layer = torch.jit.trace(torch.nn.Linear(2, 2), ones)
        torch.jit.save(layer, "latest.pt")
        assert torch.jit.load("runs/best.pt")(ones).equal(layer(ones))

        os.rename("real.pt", "old.pt")
        assert torch.load("old.pt", mmap=True).sum() == 0
        torch.from_file("old.pt", shared=True, size=2).fill_(1)

        os.rename("real.safetensors", "old.safetensors")
        safetensors.torch.save_file({"w": ones}, "real.safetensors")
        assert safetensors.torch.load_file("real.safetensors")["w"].equal(ones)
        assert safetensors.torch.load_file("old.safetensors")["w"].sum() == 0
        safetensors.numpy.save_file({"w": np.ones(2)}, Path("new/w.safetensors"))
        with safetensors.safe_open(filename="new/w.safetensors", framework="np") as file:
            assert isinstance(file, safetensors.safe_open) and file.get_tensor("w").sum() == 2

        np.save("new/a", np.ones(2))
        np.savez("b", a=np.load("new/a.npy", mmap_mode="r"))
        np.load("b.npz")["a"].tofile("log.txt")
        np.memmap("log.txt", dtype=float, mode="r+")[0] = 5
        assert np.fromfile("log.txt").tolist() == [5, 1]

        os.makedirs("../hub")
        for path in ("../hub/weights", "log.txt"):
            torch.hub.download_url_to_file(Path("../served").resolve().as_uri(), path, progress=False)
            assert open(path).read() == "weights"
        """,
    )
    assert sandbox.diverted()["runs/best.pt"] == ("write", True)
    assert [path.name for path in (sandbox.base / "hub").iterdir()] == ["weights"]


NATIVE_WRITERS = {
    "h5py": """
        with h5py.File(path, "w") as file:
            file["a"] = [1]
        with h5py.File(path, mode="a") as file:
            file["b"] = [2]
        assert list(h5py.File(path)) == ["a", "b"]
    """,
    "cv2": """
        assert cv2.imwrite(path, np.zeros((2, 2), np.uint8)) and cv2.imread(path).shape == (2, 2, 3)
    """,
    "pyarrow.parquet": """
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), path)
        assert pyarrow.parquet.read_table(path).num_rows == 1 and pyarrow.memory_map(path).read(4) == b"PAR1"
        import pandas
        pandas.DataFrame({"a": [1, 2]}).to_parquet(path)
        assert len(pandas.read_parquet(path)) == 2
    """,
    "tokenizers": """
        tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(path)
        assert tokenizers.Tokenizer.from_file(path).get_vocab() == {"a": 0}
    """,
}


@pytest.mark.simulator
@pytest.mark.parametrize("sandbox", ["overlay", "landlock", "python"], indirect=True)
@pytest.mark.parametrize("module", NATIVE_WRITERS)
def test_native_writers(sandbox, module):
    pytest.importorskip(module)
    (sandbox.project / "old.png").write_text("old")
    start = f"import os, numpy as np, {module}\nos.mkdir('new')\nfor path in ('old.png', 'new/file.png'):"
    sandbox.run(start + NATIVE_WRITERS[module])
