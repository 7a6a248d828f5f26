import importlib.util
import struct

import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.errors import JaxkvError

pytestmark = pytest.mark.usefixtures("no_plot")


def read_scalars(directory):
    """(step, tag, value) from TFRecord files: a length, a checksum, an event and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    contents, scalars = b"".join(path.read_bytes() for path in directory.iterdir()), []
    while contents:
        (length,) = struct.unpack_from("<Q", contents)
        event, contents = Event.FromString(contents[12 : 12 + length]), contents[16 + length :]
        scalars += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return scalars


def test_callback_receives_each_step_once_across_a_resume(config_file, text_file, tmp_path):
    records = []
    for stop_at in (4, None, None):
        result = jaxkv.train(
            config_file, text_file, tmp_path / "run", stop_at=stop_at, callback=records.append
        )
    assert records == result.metrics() and [record["step"] for record in records] == list(range(1, 11))


def test_exception_in_the_callback_saves_a_checkpoint(config_file, text_file, tmp_path, capsys):
    with pytest.raises(ZeroDivisionError):
        jaxkv.train(config_file, text_file, tmp_path / "run", callback=lambda record: 1 / 0)
    resumed, expected = (jaxkv.train(config_file, text_file, tmp_path / name) for name in ("run", "other"))
    assert resumed.metrics() == expected.metrics() and "resuming at step 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "first_flags", [["--tensorboard", "--stop-at", "4"], []], ids=["resumed", "finished"]
)
def test_tensorboard_log_has_each_metric_once(config_file, text_file, tmp_path, first_flags):
    pytest.importorskip("tensorboardX")
    for flags in (first_flags, ["--tensorboard"]):
        main(["train", str(config_file), "--data", str(text_file), "--out", str(tmp_path / "run"), *flags])
    assert read_scalars(tmp_path / "run" / "tensorboard") == [
        (record["step"], name, pytest.approx(value, rel=1e-6))
        for record in jaxkv.train(config_file, text_file, tmp_path / "run").metrics()
        for name, value in record.items()
        if name != "step"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tensorboard": True}, "install jaxkv's tensorboard extra"), ({"callback": 3}, "must be a function")],
)
def test_unusable_option_is_rejected_before_training(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(JaxkvError, match=message):
        jaxkv.train(out=tmp_path / "run", **options)
