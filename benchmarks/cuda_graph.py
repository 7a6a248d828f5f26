"""A Llama decode loop in PyTorch as serving engines write it, with one CUDA graph for each step.

QKV and gate/up are fused, the code between attention calls is compiled, and FlashAttention reads exactly the
filled slots. Prefill is plain eager code. Without a GPU, the steps run uncaptured.
"""

import functools
import time

import torch
from engines import Transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def normalize(x, weight, eps):
    return functional.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype) * weight


def prepare_attention(x, weights, keys, values, positions, cos, sin, eps):
    """Write the tokens' keys and values, and return their queries."""
    kv_heads, head_dim = keys.shape[1], keys.shape[3]
    qkv = functional.linear(normalize(x, weights["attention_norm"], eps), weights["qkv"])
    qk, v = qkv.unflatten(-1, (-1, head_dim)).transpose(1, 2).tensor_split([-kv_heads], 1)
    first, second = qk.chunk(2, -1)
    q, k = (qk * cos + torch.cat([-second, first], -1) * sin).tensor_split([-kv_heads], 1)
    keys[:, :, positions], values[:, :, positions] = k, v
    return q.contiguous()


def finish_layer(x, attended, weights, eps):
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), weights["output"])
    gate, up = functional.linear(normalize(x, weights["mlp_norm"], eps), weights["gate_up"]).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, weights["down"])


def select_token(x, norm, head, eps):
    return functional.linear(normalize(x, norm, eps), head).argmax(-1)


class CudaGraph(Transformers):
    def __init__(self, model: str, dtype: str, mode: str) -> None:
        super().__init__(model, dtype, "")
        torch.set_grad_enabled(False)
        torch._inductor.config.coordinate_descent_tuning = True  # also generates matrix-vector kernels
        self.layers = []
        while self.model.model.layers:
            layer = self.model.model.layers.pop(0)
            attention, mlp = layer.self_attn, layer.mlp
            parts = {
                "attention_norm": [layer.input_layernorm],
                "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
                "output": [attention.o_proj],
                "mlp_norm": [layer.post_attention_layernorm],
                "gate_up": [mlp.gate_proj, mlp.up_proj],
                "down": [mlp.down_proj],
            }
            self.layers.append({name: torch.cat([x.weight for x in group]) for name, group in parts.items()})
        self.eager = prepare_attention, finish_layer, select_token
        self.compiled = (
            [torch.compile(x, dynamic=False) for x in self.eager]
            if self.model.device.type == "cuda"
            else self.eager
        )
        self._build_loop = functools.lru_cache(1)(self._build_loop)

    def generate(self, prompts: list[list[int]], new: int) -> tuple[float, float, list[int]]:
        prefill, steps, tokens = self._build_loop(len(prompts), len(prompts[0]), new)
        start_time = time.perf_counter()
        tokens[:, : len(prompts[0])] = torch.tensor(prompts)
        prefill()
        tokens[0, 0].item()  # waits for the device
        first_token_seconds = time.perf_counter() - start_time
        for run_step in steps:
            run_step()
        generated = tokens[0, len(prompts[0]) :].tolist()
        return first_token_seconds, time.perf_counter() - start_time, generated

    def _build_loop(self, batch_size: int, length: int, new: int):
        model, config, device = self.model, self.model.config, self.model.device
        shape = batch_size, config.num_key_value_heads, length + new, config.head_dim
        cache = [[torch.zeros(shape, dtype=model.dtype, device=device) for _ in "kv"] for _ in self.layers]
        tokens = torch.zeros(batch_size, length + new, dtype=torch.long, device=device)
        all_positions = torch.arange(length + new, device=device)
        (all_cos,), (all_sin,) = model.model.rotary_emb(cache[0][0], all_positions[None])

        def forward(functions, sequences: slice, start: int, end: int) -> None:
            (prepare, finish, select), eps = functions, config.rms_norm_eps
            x = model.model.embed_tokens(tokens[sequences, start:end])
            rope = [table[start:end].clone() for table in (all_positions, all_cos, all_sin)]
            for weights, layer_cache in zip(self.layers, cache, strict=True):
                keys, values = (
                    layer_cache if sequences == slice(None) else (y[sequences] for y in layer_cache)
                )
                q = prepare(x, weights, keys, values, *rope, eps)
                with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                    attended = functional.scaled_dot_product_attention(
                        q, keys[:, :, :end], values[:, :, :end], is_causal=start == 0, enable_gqa=True
                    )
                x = finish(x, attended, weights, eps)
            tokens[sequences, end] = select(x[:, -1], model.model.norm.weight, model.lm_head.weight, eps)

        def prefill() -> None:
            for index in range(batch_size):
                forward(self.eager, slice(index, index + 1), 0, length)

        steps = [
            functools.partial(forward, self.compiled, slice(None), i, i + 1)
            for i in range(length, length + new - 1)
        ]
        if device.type == "cuda":
            for _ in range(2):  # compiles and tunes
                steps[0]()
            graphs, pool, stream = (
                [torch.cuda.CUDAGraph() for _ in steps],
                torch.cuda.graph_pool_handle(),
                torch.cuda.Stream(),
            )
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for graph, run_step in zip(graphs, steps, strict=True):
                    graph.capture_begin(pool)
                    run_step()
                    graph.capture_end()
            steps = [graph.replay for graph in graphs]
        return prefill, steps, tokens
