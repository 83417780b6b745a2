"""Continues a text with an exported decoder. One library reads the prompt and makes each token.

    tuner tune distilgpt2.onnx --dim batch=1 --dim seq=1..128 --dim past=0..896 --time 3m
    tuner export distilgpt2.onnx --dim batch=1 --dim seq=1..128 --dim past=0..896 -o gpt.so
    python examples/generate.py gpt.so tokenizer.json "The first thing to know about compilers"

The model takes `input_ids`, perhaps `attention_mask` and `position_ids`, and its caches. It gives
the logits, and then the caches in the same order. The tokenizer needs `pip install tokenizers`.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tuner


def generate(model: Any, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The likeliest token, `count` times. Each cache that is given back grows where it lies."""
    cache = {
        spec.name: np.zeros([0 if isinstance(n, str) else n for n in spec.shape], spec.dtype)
        for spec in model.inputs
        if len(spec.shape) == 4
    }
    ids, length = np.array([prompt]), len(prompt)
    for _ in range(count):
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - ids.size, length)[None],
            **cache,
        }
        logits, *longer = model(*(inputs[spec.name] for spec in model.inputs))
        cache = dict(zip(cache, longer, strict=True))
        ids, length = logits[:, -1:].argmax(-1), length + 1
        yield ids.item()


if __name__ == "__main__":
    from tokenizers import Tokenizer

    library, vocabulary, text = sys.argv[1:]
    tokenizer = Tokenizer.from_file(vocabulary)
    new = generate(tuner.load(library), tokenizer.encode(text).ids, 40)
    print(text + tokenizer.decode(list(new)))
