import json
import subprocess
import sys

import pytest

from jaxkv.cli import main


def test_json_report_includes_device_fit_and_table(capsys, tmp_path):
    plot = tmp_path / "plots" / "sizes.png"
    flags = ["--context", "4 096", "--batch", "4", "--device", "24 GiB", "--plot", str(plot)]
    main(["size", "llama-2-7b", *flags, "--table", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["kv_bytes"], report["allocated_bytes"]) == (2**33, 2**33 + 16)
    assert (report["bytes_per_token"], report["weight_bytes"]) == (2**19, 2 * 6_738_415_616)
    assert (report["fits"], report["largest_batch"]) == (True, 5)
    assert report["table"][0]["allocated_bytes"]["float16"] == report["allocated_bytes"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_invalid_context_exits_with_message():
    with pytest.raises(SystemExit, match="jaxkv: context must be between 1 and"):
        main(["size", "gpt2", "--context", "-5"])


def test_size_imports_no_slow_library():
    script = """
import sys
from jaxkv.cli import main
main(["size", "gpt2", "--device", "v5e", "--mesh", "model=2", "--table"])
for preset in ("tiny-per-layer", "tiny-shared", "tiny-tied", "tiny-gated", "tiny-mla"):
    main(["size", preset, "--table"])
main(["size", "--layers", "32", "--kv-heads", "32", "--head-dim", "128"])
print([name for name in ("jax", "numpy", "transformers", "matplotlib") if name in sys.modules])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "2.15 GB" in output
    assert output.splitlines()[-1] == "[]"


def test_report_states_that_weights_exceed_device_memory(capsys):
    main(["size", "--model", "llama-3.1-8b", "--device", "t4"])
    assert "the weights alone are too large" in capsys.readouterr().out
