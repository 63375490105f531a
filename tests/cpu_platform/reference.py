"""Tiny models and what transformers makes of them. These run in the child process."""

import random

import numpy as np

from tests.support import inline_engine
from tests.support.tiny_models import VOCAB_SIZE, tiny_model


def prompt(length):
    return random.Random(length).choices(range(VOCAB_SIZE), k=length)


def start_tiny(kind, folder, **options):
    model = tiny_model(kind, folder)
    inline_engine.start(model, skip_tokenizer_init=True, **options)
    return model


def logits(model, sequences):
    """For each sequence, the logits of what follows each of its tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    with torch.no_grad():
        return [reference(torch.tensor([tokens])).logits[0].numpy() for tokens in sequences]


def logprobs(model, sequences):
    return [x - np.logaddexp.reduce(x, -1, keepdims=True) for x in logits(model, sequences)]
