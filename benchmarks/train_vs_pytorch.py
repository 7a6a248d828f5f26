"""Times `jaxkv train shakespeare-char` beside nanoGPT's CPU recipe in PyTorch, each as a whole process.

    python benchmarks/train_vs_pytorch.py tinyshakespeare.txt

Both hold out the last tenth of the text, and report their loss over all of it in sequences of 64 characters.
jaxkv starts with an empty cache, so it tokenizes and compiles. The baseline omits nanoGPT's periodic
evaluations and checkpoints.
"""

import argparse
import importlib.metadata
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


def train_pytorch_baseline(path):
    import torch
    from torch import nn
    from torch.nn import functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
            self.out = nn.Linear(WIDTH, WIDTH, bias=False)
            up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
            self.up = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), up, nn.GELU())

        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(attended.transpose(1, 2).flatten(2))
            return x + self.down(self.up(x))

    torch.manual_seed(0)
    text = path.read_text(encoding="utf-8")
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([ids[character] for character in text])
    train, val = tokens.tensor_split([int(0.9 * len(tokens))])
    embedding, positions = nn.Embedding(len(ids), WIDTH), nn.Embedding(CONTEXT, WIDTH)
    body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    model = nn.ModuleList([embedding, positions, body])
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            adds_to_residual = name.endswith(("out.weight", "down.weight"))
            nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if adds_to_residual else 1))

    def compute_loss(sequences, reduction="mean"):
        logits = body(embedding(sequences[:, :-1]) + positions.weight) @ embedding.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten(), reduction=reduction)

    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / (WARMUP + 1) if step < WARMUP else 1e-4 + 9e-4 * cosine
        compute_loss(
            train[torch.randint(len(train) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        ).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    sequences = val.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        total = sum(compute_loss(part, "sum").item() for part in sequences.split(64))
    parameters = sum(weight.numel() for weight in model.parameters())
    return {"val_loss": total / (len(sequences) * CONTEXT), "parameters": parameters}


def time_process(name, *arguments, **environment):
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=True).stdout
    seconds, result = time.perf_counter() - start_time, json.loads(output)
    print(f"{name:<24}{seconds:6.1f} s  loss {result['val_loss']:.4f}  {result['parameters']:,} parameters")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="tiny Shakespeare")
    parser.add_argument("--baseline", action="store_true", help="run only the baseline, in this process")
    arguments = parser.parse_args()
    if arguments.baseline:
        print(json.dumps(train_pytorch_baseline(arguments.data)))
        return
    version = importlib.metadata.version
    with tempfile.TemporaryDirectory() as directory:
        train = (
            "-m",
            "jaxkv",
            "train",
            "shakespeare-char",
            "--data",
            arguments.data,
            "--out",
            f"{directory}/run",
        )
        cold = {"JAXKV_CACHE": f"{directory}/cache", "JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled"}
        jaxkv_seconds = time_process(f"jaxkv on jax {version('jax')}", *train, "--json", **cold)
    pytorch_seconds = time_process(f"torch {version('torch')}", __file__, arguments.data, "--baseline")
    print(f"jaxkv takes {jaxkv_seconds / pytorch_seconds:.0%} of the baseline's time")


if __name__ == "__main__":
    main()
