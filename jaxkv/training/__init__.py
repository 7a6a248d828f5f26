"""The trainer: pretraining, fine-tuning and distillation."""
