"""Training steps of a GPT-2 preset on random tokens in bfloat16 mixed precision, for `accelerator.py`."""

import time

import numpy as np
from engines import create_hugging_face_config

STEP_COUNT = 8


class JaxkvTrainer:
    def __init__(self, preset: str, batch_size: str, context: str, optimizer: str) -> None:
        import jaxkv
        from jaxkv.training.job import prepare_job
        from jaxkv.training.sharding import TrainingSharding
        from jaxkv.training.trainer import Trainer

        tokens = np.random.default_rng(0).integers(jaxkv.read_config(preset).vocab_size, size=2**20)
        settings = {"batch": int(batch_size), "context": int(context), "optimizer": optimizer}
        self.trainer = Trainer(
            prepare_job(preset, [tokens], **settings), TrainingSharding.create({"data": 1})
        )
        self.trainer.initialize()

    def time_step(self) -> float:
        start_time = time.perf_counter()
        step_count = len(self.trainer.run_steps(STEP_COUNT))
        return (time.perf_counter() - start_time) / step_count


class TorchTrainer:
    """As nanoGPT: `torch.compile`, FlashAttention, fused AdamW, and the vocabulary padded to 64."""

    def __init__(self, preset: str, batch_size: str, context: str) -> None:
        import torch
        import transformers

        config, self.torch = create_hugging_face_config(preset), torch
        config.update(dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0))
        config.update({"activation_function": "gelu_pytorch_tanh", "use_cache": False})
        config.vocab_size += -config.vocab_size % 64
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModel.from_config(config, dtype=torch.float32).to(device).train()
        self.tokens = torch.randint(config.vocab_size, (int(batch_size), int(context) + 1), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

        def compute_loss(tokens):
            with torch.autocast(device, torch.bfloat16):
                x = self.model.wte(tokens[:, :-1]) + self.model.wpe.weight[: int(context)]
                for block in self.model.h:  # called with no mask, attention is causal FlashAttention
                    x = block(x)
                logits = torch.nn.functional.linear(self.model.ln_f(x), self.model.wte.weight)
                return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

        self.compute_loss = torch.compile(compute_loss, dynamic=False, disable=device == "cpu")

    def time_step(self) -> float:
        start_time = time.perf_counter()
        for _ in range(STEP_COUNT):
            (loss := self.compute_loss(self.tokens)).backward()
            self.torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        (loss + self.model.wte.weight[0, 0]).item()  # waits for the last update
        return (time.perf_counter() - start_time) / STEP_COUNT
