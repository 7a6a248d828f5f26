"""Runs the notebooks' setup cells against mocks of pip, the Hub and Colab, and then every cell."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

from jaxkv.data.reader import DataBatch, DataReader

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
EXPECTED_OUTPUTS = {
    "quickstart": [
        r"MQA, +int8: +\d+ MB",
        r"validation loss \d",
        r"decode \d+ tokens",
        "identical tokens: True",
        r"reconstruction: recall \d",
    ],
    "gqa_comparison": [
        "524,288 bytes per token",
        r"MQA: loss \d\.\d+ ± \d",
        r"(.+: recall \d\.\d\d, [\d,]+ cache bytes\n){3}",
        r"report\.html",
    ],
}
COMMON_CELLS = ("install", "check-versions", "check-device", "mount-drive", "flush-drive")
CORPUS_CELLS = ("install", "mount-drive", "select-corpus")
WHEEL = "jaxkv-0.1.0-py3-none-any.whl"
# From the metadata of jax 0.11.2.
JAX_REQUIREMENTS = [
    "jaxlib<=0.11.2,>=0.11.2",
    'jaxlib==0.11.1; extra == "ci"',
    'libtpu==0.0.48.*; extra == "tpu"',
    'jax-cuda13-plugin[with-cuda]<=0.11.2,>=0.11.2; extra == "cuda13"',
]
MATCHED_VERSIONS = {"jaxkv": "0.1.0", "jax": "0.11.2", "jaxlib": "0.11.2", "numpy": "2.1.3"}


def read_code_cells(notebook_name):
    cells = json.loads((NOTEBOOKS / f"{notebook_name}.ipynb").read_text(encoding="utf-8"))["cells"]
    return {cell["id"]: cell for cell in cells if cell["cell_type"] == "code"}


def run_cells(*cell_ids, notebook_name="quickstart", **form_fields):
    """Execute cells with the given values in their form fields, and return their globals."""
    namespace = {}
    for cell_id in cell_ids:
        source = "".join(read_code_cells(notebook_name)[cell_id]["source"])
        for name, value in form_fields.items():
            source = re.sub(rf"(?m)^{name} = .*# @param.*", f"{name} = {value!r}", source)
        exec(source, namespace)
    return namespace


def get_cuda_versions(extra, plugin, pjrt):
    return {f"jax-{extra}-plugin": plugin, f"jax-{extra}-pjrt": pjrt}


def get_installed_requirements(pip):
    return [call.args[0][-1] for call in pip.call_args_list]


@pytest.fixture(autouse=True)
def pip(monkeypatch, request):
    """A mock of `subprocess.run`, so that no cell that runs in this process installs anything."""
    if request.node.get_closest_marker("notebook"):
        return None
    monkeypatch.setattr(subprocess, "run", mock.Mock(return_value=SimpleNamespace(returncode=0)))
    return subprocess.run


@pytest.fixture
def versions(monkeypatch, tmp_path):
    """The installed versions by package, in a new kernel whose working directory is `tmp_path`."""
    versions = {}

    def find_distributions(name):
        return [SimpleNamespace(version=versions[name])] if versions.get(name) else []

    monkeypatch.setattr(importlib.metadata, "distributions", find_distributions)
    monkeypatch.setattr(importlib.metadata, "requires", {"jax": JAX_REQUIREMENTS}.get)
    for name in ("jax", "jaxlib", "flax", "numpy", "ml_dtypes"):
        monkeypatch.setitem(sys.modules, name, None)  # also makes importing it an error
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return versions


@pytest.fixture
def repairing_pip(pip, versions):
    """Installs what any requirement on jax 0.11.2 would."""

    def update_versions(*args, **kwargs):
        versions.update({name: "0.11.2" for name in versions if name.startswith(("jax-", "jaxlib"))})
        if "libtpu" in versions:
            versions["libtpu"] = "0.0.48"
        return mock.DEFAULT

    pip.side_effect = update_versions
    return pip


@pytest.mark.parametrize("notebook_name", EXPECTED_OUTPUTS)
def test_notebook_has_no_outputs_and_the_common_cells(notebook_name):
    cells, quickstart_cells = read_code_cells(notebook_name), read_code_cells("quickstart")
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells.values())
    assert [cells[x] for x in COMMON_CELLS] == [quickstart_cells[x] for x in COMMON_CELLS]
    assert list(cells)[-1] == "flush-drive"


@pytest.mark.parametrize(
    ("source", "expected_requirement"),
    [
        (" https://example.invalid/jaxkv ", "git+https://example.invalid/jaxkv"),
        ("git+https://example.invalid/jaxkv@main", "git+https://example.invalid/jaxkv@main"),
        (f"/my files (1)/{WHEEL}", f"/my files (1)/{WHEEL}"),
    ],
)
def test_source_overrides_an_uploaded_wheel(pip, versions, source, expected_requirement):
    Path(WHEEL).touch()
    run_cells("install", SOURCE=source)
    assert pip.call_args.args[0] == [sys.executable, "-m", "pip", "install", expected_requirement]


@pytest.mark.parametrize(
    ("uploads", "expected_index", "expected_name"),
    [
        ([WHEEL, "jax-9.0.0-py3-none-any.whl"], 0, WHEEL),
        (
            ["jaxkv-0.10.0-py3-none-any.whl", "jaxkv-0.9.0-py3-none-any.whl"],
            0,
            "jaxkv-0.10.0-py3-none-any.whl",
        ),
        ([WHEEL, "jaxkv-0.1.0-py3-none-any (1).whl"], 1, WHEEL),
        (["jaxkv-0.1.0-py3-none-any (1).whl", WHEEL], 1, WHEEL),
        (["jaxkv-0.1.0-py3-none-any(2) (1).whl"], 0, WHEEL),
    ],
)
def test_newest_wheel_is_installed_under_a_valid_name(pip, versions, uploads, expected_index, expected_name):
    for index, name in enumerate(uploads):
        Path(name).write_text(name)
        os.utime(name, (index, index))
    run_cells("install")
    [wheel] = map(Path, get_installed_requirements(pip))
    assert (wheel.name, wheel.read_text()) == (expected_name, uploads[expected_index])


def test_install_reports_missing_wheel_and_pip_failure(pip, versions):
    with pytest.raises(ValueError, match=r"Upload jaxkv's wheel .* or set SOURCE"):
        run_cells("install")
    pip.return_value = SimpleNamespace(returncode=1, stderr="no such file")
    with pytest.raises(RuntimeError, match="no such file"):
        run_cells("install", SOURCE="missing.whl")


def test_this_environment_needs_no_installation(pip):
    run_cells("install", "check-versions")
    pip.assert_not_called()


@pytest.mark.parametrize(
    ("changed_versions", "expected_requirements"),
    [
        ({}, []),
        ({"libtpu": "0.0.48.1"}, []),
        ({"libtpu": "0.0.50"}, []),  # Colab's TPU runtime
        (get_cuda_versions("cuda13", "0.11.2", "0.11.2"), []),
        ({"libtpu": "0.0.21"}, ["jax[tpu]==0.11.2"]),
        ({"jaxlib": "0.11.1"}, ["jax==0.11.2"]),
        ({"jaxlib": "0.12.0"}, ["jax==0.11.2"]),
        ({"jaxlib": None}, ["jax==0.11.2"]),
        (get_cuda_versions("cuda13", "0.11.1", "0.11.1"), ["jax[cuda13]==0.11.2"]),
        (get_cuda_versions("cuda12", "0.11.2", "0.7.2"), ["jax[cuda12]==0.11.2"]),
        (get_cuda_versions("cuda12", None, "0.11.2"), ["jax[cuda12]==0.11.2"]),
        (get_cuda_versions("cuda13", "0.11.1", "0.11.1") | {"jaxlib": "0.11.1"}, ["jax[cuda13]==0.11.2"]),
    ],
)
def test_only_mismatches_are_repaired(repairing_pip, versions, changed_versions, expected_requirements):
    versions.update(MATCHED_VERSIONS | changed_versions)
    run_cells("install", "check-versions")
    assert get_installed_requirements(repairing_pip) == expected_requirements


def test_ineffective_repair_is_reported(versions):
    versions.update(MATCHED_VERSIONS, libtpu="0.0.21")
    with pytest.raises(RuntimeError, match=r"still do not match after installing jax\[tpu\]"):
        run_cells("install", "check-versions")


@pytest.mark.parametrize(
    ("name", "imported_version", "libtpu"),
    [("jax", "0.11.1", "0.0.48"), ("numpy", "2.0.2", "0.0.48"), ("jax", "0.11.2", "0.0.21")],
)
def test_upgrade_after_import_requires_restart(
    repairing_pip, versions, monkeypatch, name, imported_version, libtpu
):
    versions.update(MATCHED_VERSIONS, libtpu=libtpu)
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=imported_version))
    with pytest.raises(RuntimeError, match=f"{name} was imported before the upgrade.*Restart"):
        run_cells("install", "check-versions")
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=versions[name]))
    run_cells("install", "check-versions")


@pytest.mark.parametrize(
    ("backend", "platforms", "tpu_count", "has_gpu", "expected_error"),
    [
        ("cpu", "", 1, False, r"A TPU is attached.*jax\[tpu\]=="),
        ("cpu", "", 0, True, r"A GPU is attached.*jax\[cuda13\]=="),
        ("cpu", "cpu", 0, True, None),
        ("cpu", "", 0, False, None),
        ("gpu", "", 0, True, None),
    ],
)
def test_fallback_to_cpu_is_reported(monkeypatch, backend, platforms, tpu_count, has_gpu, expected_error):
    import jax
    from jax._src import hardware_utils

    jax.devices()  # initializes the backend before the hardware is mocked
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (tpu_count, None))
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: has_gpu)
    if expected_error:
        with pytest.raises(RuntimeError, match=expected_error):
            run_cells("install", "check-device")
    else:
        assert run_cells("install", "check-device")["scale"] == {"cpu": "cpu", "gpu": "accelerator"}[backend]


def test_drive_is_flushed_from_outside_its_mount_point(monkeypatch):
    colab = mock.Mock()
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    with mock.patch.multiple(os, chdir=colab.chdir, makedirs=mock.Mock()):
        run_cells("install", "mount-drive", "flush-drive", KEEP_RUNS_ON_DRIVE=True)
    assert colab.mock_calls == [
        mock.call.drive.mount("/content/drive"),
        mock.call.chdir("/content/drive/MyDrive/jaxkv"),
        mock.call.chdir("/content"),
        mock.call.drive.flush_and_unmount(),
    ]


@pytest.mark.parametrize("notebook_name", EXPECTED_OUTPUTS)
@pytest.mark.parametrize("corpus", ["WikiText-2", "TinyStories", "my.parquet"])
def test_selected_corpus_is_readable(monkeypatch, tmp_path, notebook_name, corpus):
    def download_file(repo_id, filename, repo_type):
        assert corpus.removesuffix("-2").lower() in repo_id.lower() and repo_type == "dataset"
        path = tmp_path / Path(filename).name
        path.symlink_to((tmp_path / "my.parquet").rename(tmp_path / "blob"))  # as in the Hub's cache
        return str(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["first", "", "second"]}), "my.parquet")
    namespace = run_cells(*CORPUS_CELLS, notebook_name=notebook_name, CORPUS=corpus)
    [batch] = DataReader().read_batches(namespace["DATA"])
    assert batch == DataBatch(["first", "second"], is_documents=True)


@pytest.mark.parametrize("notebook_name", EXPECTED_OUTPUTS)
@pytest.mark.parametrize("corpus", ["missing.txt", ""])
def test_missing_corpus_is_reported(notebook_name, corpus):
    with pytest.raises(FileNotFoundError, match=f"CORPUS={corpus!r}"):
        run_cells(*CORPUS_CELLS, notebook_name=notebook_name, CORPUS=corpus)


@pytest.mark.notebook
@pytest.mark.parametrize("notebook_name", EXPECTED_OUTPUTS)
def test_every_cell_runs(notebook_name, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAXKV_NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compilation dominates
    monkeypatch.setenv("PIP_DRY_RUN", "1")  # a repair must not change the test environment
    notebook = nbformat.read(NOTEBOOKS / f"{notebook_name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    stdout = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    missing = [pattern for pattern in EXPECTED_OUTPUTS[notebook_name] if not re.search(pattern, stdout)]
    assert missing == [], stdout
