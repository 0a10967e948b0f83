"""The ViT in PyTorch, for torch_peer.py."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

LABELS = 10


def make_vit(sizes: dict[str, int], device: str, shortcut: bool) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """The forward function and the parameters. `shortcut` changes the work of the last block, but not the logits."""
    width, patch, heads = sizes["hidden_size"], sizes["patch_size"], sizes["num_attention_heads"]
    side = sizes["image_size"] // patch

    def make_block() -> nn.ModuleList:
        hidden = sizes["intermediate_size"]
        mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        return nn.ModuleList([nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width), mlp])

    embed = nn.Linear(3 * patch * patch, width)
    blocks = nn.ModuleList(make_block() for _ in range(sizes["num_hidden_layers"]))
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, LABELS))
    learned = nn.ParameterList(0.02 * torch.randn(1, tokens, width) for tokens in (1, side * side + 1))
    parameters = list(nn.ModuleList([embed, blocks, head, learned]).to(device).parameters())

    def whole_block(block: nn.ModuleList, x: Tensor) -> Tensor:
        norm, qkv, out, mlp = block
        q, k, v = qkv(norm(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp(x)

    def class_token_block(block: nn.ModuleList, x: Tensor) -> Tensor:
        """As vit_train's last block: keys and values for all tokens, and the rest for the class token only."""
        norm, qkv, out, mlp = block
        normed = norm(x)
        weights, biases = qkv.weight.split([width, 2 * width]), qkv.bias.split([width, 2 * width])
        q = functional.linear(normed[:, :1], weights[0], biases[0]).unflatten(-1, (heads, -1)).transpose(1, 2)
        k, v = functional.linear(normed, weights[1], biases[1]).unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4)
        x = x[:, :1] + out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp(x)

    def forward(images: Tensor) -> Tensor:
        batch = len(images)
        patches = images.view(batch, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)
        x = embed(patches.reshape(batch, side * side, -1))
        x = torch.cat([learned[0].expand(batch, -1, -1), x], dim=1) + learned[1]
        for block in blocks:
            x = class_token_block(block, x) if shortcut and block is blocks[-1] else whole_block(block, x)
        return head(x[:, 0])

    return forward, parameters
