"""GPT-2 and Llama in PyTorch, for torch_peer.py. The table is tied to the head, and padded to a multiple of 128."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def make_language_model(sizes: dict[str, Any], device: str) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """The forward function, which gives a row of logits for each token, and the parameters."""
    is_llama = sizes["type"] == "llama"
    width, heads, hidden = sizes["hidden_size"], sizes["num_attention_heads"], sizes["intermediate_size"]
    key_heads, dim = sizes.get("num_key_value_heads", heads), width // heads
    length = sizes["max_position_embeddings"]

    def make_norm() -> nn.Module:
        return nn.RMSNorm(width, eps=1e-6) if is_llama else nn.LayerNorm(width)

    def make_block() -> nn.ModuleList:
        shapes = [
            (width, width + 2 * key_heads * dim),
            (width, width),
            (width, hidden * (1 + is_llama)),
            (hidden, width),
        ]
        return nn.ModuleList([make_norm(), make_norm(), *(nn.Linear(*shape, bias=not is_llama) for shape in shapes)])

    blocks = nn.ModuleList(make_block() for _ in range(sizes["num_hidden_layers"]))
    last_norm = make_norm()
    rows = [-(-sizes["vocab_size"] // 128) * 128, *([] if is_llama else [length])]
    tables = nn.ParameterList(0.02 * torch.randn(count, width) for count in rows)
    parameters = list(nn.ModuleList([blocks, last_norm, tables]).to(device).parameters())
    angles = torch.outer(torch.arange(length), 10000 ** (-torch.arange(0, dim, 2) / dim)).to(device)
    cosines, sines = angles.cos(), angles.sin()

    def turned(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1).type_as(x)

    def forward(tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, tables[0])
        x = x if is_llama else x + tables[1]
        for first_norm, second_norm, qkv, out, up, down in blocks:
            q, k, v = (
                qkv(first_norm(x)).unflatten(-1, (-1, dim)).transpose(1, 2).split([heads, key_heads, key_heads], 1)
            )
            q, k = (turned(q), turned(k)) if is_llama else (q, k)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=key_heads < heads)
            x = x + out(mixed.transpose(1, 2).flatten(2))
            y = up(second_norm(x))
            x = x + down(
                functional.silu(y[..., :hidden]) * y[..., hidden:]
                if is_llama
                else functional.gelu(y, approximate="tanh")
            )
        return functional.linear(last_norm(x), tables[0]).flatten(0, 1)

    return forward, parameters
