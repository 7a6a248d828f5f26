import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tomli_w

from jaxkv import JaxkvError, ModelConfig, RopeConfig, read_config
from jaxkv.checkpoints.weights import get_variable_shapes
from jaxkv.config.sources import list_presets
from jaxkv.config.training import TrainConfig
from jaxkv.config.validation import to_table
from jaxkv.model import Decoder
from tests.helpers import DECODER_OPTIONS, GPT2_KIND, LONGROPE, create_tiny_config

TOML = "[model]\nnum_layers = 2\nhidden_size = 48\nnum_heads = 6\n"


def test_unset_fields_follow_from_the_others():
    config = ModelConfig(num_layers=1, hidden_size=768, num_heads=12)
    assert (config.num_kv_heads, config.head_dim, config.mlp_size) == (12, 64, 2048)
    assert ModelConfig(num_layers=1, hidden_size=768, num_heads=12, gated_mlp=False).mlp_size == 3072


@pytest.mark.parametrize("dtype", ["bf16", "BFloat16", jnp.bfloat16, jnp.dtype("bfloat16")])
def test_a_dtype_has_many_spellings(dtype):
    assert create_tiny_config(dtype=dtype).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_heads": 3}, r"num_kv_heads \(3\) must divide num_heads \(4\)"),
        ({"num_heads": 6}, r"num_heads \(6\) must divide hidden_size \(32\)"),
        ({"head_dim": 7}, "must be even"),
        ({"num_kv_heads": 0}, "num_kv_heads must be between 1"),
        ({"num_layers": True}, "num_layers must be a whole number"),
        ({"num_layers": 1.5}, "num_layers must be a whole number"),
        ({"norm_eps": float("nan")}, "norm_eps must be between"),
        ({"norm_eps": 10**400}, "norm_eps is too large"),
        ({"activation": "gleu"}, "did you mean 'gelu'"),
        ({"dtype": "int8"}, "unknown dtype 'int8'"),
        ({"global_layers": [2]}, "global_layers must be below"),
        ({"rope": {"scaling": "yarn"}}, "needs original_context"),
        ({"rope": {"theta": 1}}, "theta must be between"),
        ({"rope": {"short_factors": [1]}}, "must be set together"),
        ({"rope": LONGROPE | {"long_factors": [2]}}, "need 4 values each"),
        ({"window_rope": LONGROPE}, "window_rope cannot"),
        ({"layers_without_rope": [2]}, "layers_without_rope must be below"),
        ({"global_head_dim": 7}, r"global_head_dim \(7\) must be even"),
        ({"query_scale_slope": 0.1}, "needs query_scale_interval"),
        ({"qk_norm_across_heads": True}, "needs qk_norm"),
        ({"tie_kv": True, "qkv_clip": 1}, "tie_kv and qkv_clip cannot be combined"),
        ({"kv_share": 2, "kv_shared_layers": 1}, "kv_share and kv_shared_layers cannot be combined"),
        ({"kv_shared_layers": 1, "window": 8, "global_layers": [1]}, "layer 1 needs an earlier layer"),
    ],
)
def test_a_bad_config_is_refused_by_name(changes, message):
    with pytest.raises(JaxkvError, match=message):
        create_tiny_config(**changes)


@pytest.mark.parametrize(
    "changes",
    [{}, GPT2_KIND | {"qk_norm": True, "post_norms": True, "head_dim": 12}, *DECODER_OPTIONS.values()],
)
@pytest.mark.parametrize("tied", [True, False])
def test_parameters_counts_the_real_weights(changes, tied):
    config = create_tiny_config(tie_embeddings=tied, **changes)
    declared = jax.eval_shape(Decoder(config).init, jax.random.key(0), np.zeros((1, 2), np.int32))
    assert jax.tree.map(np.shape, get_variable_shapes(config)) == jax.tree.map(np.shape, declared)
    assert config.parameters == sum(weight.size for weight in jax.tree.leaves(declared))


def test_the_gpt2_preset_has_its_published_size():
    assert read_config("gpt2").parameters == 124_439_808


@pytest.mark.parametrize("name", list_presets())
def test_every_preset_survives_being_written_and_read(name, tmp_path):
    config = read_config(name)
    (tmp_path / "copy.toml").write_text(tomli_w.dumps({"model": to_table(config)}))
    assert read_config(tmp_path / "copy.toml") == config
    assert hash(read_config(f"configs/{name}.toml")) == hash(config)


def test_windowed_layers_take_their_own_rope():
    local = RopeConfig(theta=100)
    config = create_tiny_config(window=8, global_layers=[1], window_rope=local)
    assert [config.get_layer_spec(layer).window for layer in (0, 1)] == [8, None]
    assert [config.get_layer_spec(layer).rope for layer in (0, 1)] == [local, RopeConfig()]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "MODEL.TOML").write_bytes(TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(tmp_path / "MODEL.TOML") == ModelConfig(num_layers=2, hidden_size=48, num_heads=6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOML + "num_kv_head = 2", "did you mean 'num_kv_heads'"),
        (TOML + "[model.rope]\ntheat = 5", "did you mean 'theta'"),
        (TOML + 'window = "8"', "window must be a whole number"),
        (TOML.replace("[model]", ""), r"belongs under a \[model\] heading"),
        (TOML.replace("[model]", "[modle]"), "did you mean 'model'"),
        ("format_version = 2\n" + TOML, "upgrade jaxkv"),
        ("", "lacks the setting num_layers"),
        ("[model", "not valid TOML"),
        (TOML + f"window = {'9' * 5000}", "not valid TOML"),
        (TOML.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_by_cause(content, message, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(JaxkvError, match=message):
        read_config(tmp_path / "bad.toml")


def test_a_missing_file_is_not_taken_for_the_preset_of_its_name(tmp_path):
    with pytest.raises(JaxkvError, match=r"tiny-gqa\.toml does not exist"):
        read_config(tmp_path / "tiny-gqa.toml")


def test_a_billion_layers_are_rejected():
    with pytest.raises(JaxkvError, match="num_layers must be between 1 and 4,096"):
        ModelConfig(num_layers=10**9, hidden_size=8, num_heads=1)


@pytest.mark.parametrize("epochs", [0, float("nan"), float("inf")])
def test_epochs_must_be_positive_and_finite(epochs):
    with pytest.raises(JaxkvError, match="epochs must be above 0"):
        TrainConfig(epochs=epochs)
