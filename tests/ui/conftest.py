import pytest

import jaxkv
from jaxkv.data.tokenizers import ByteTokenizer


@pytest.fixture(scope="session")
def small_lm():
    config = jaxkv.ModelConfig(
        num_layers=2,
        hidden_size=16,
        num_heads=2,
        num_kv_heads=1,
        max_context=16,
        window=4,
        global_layers=(1,),
        tie_embeddings=False,
    )
    return jaxkv.LM(config, jaxkv.random_model(config).variables, ByteTokenizer())
