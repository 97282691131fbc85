"""Small models written without transformers, in two common styles."""

import math

import torch
import torch.nn.functional as F
from compiled import wide
from torch import nn

WIDTH, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY, POSITIONS = 64, 4, 2, 16, 128, 64


class Gpt2Block(nn.Module):
    """LayerNorm, one packed projection, and a triangle kept as a buffer."""

    def __init__(self, flash):
        super().__init__()
        self.flash = flash
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))
        self.dropout = nn.Dropout(0.1)
        self.register_buffer("triangle", torch.ones(1, 1, POSITIONS, POSITIONS).tril())

    def forward(self, x):
        batch, length, _ = x.shape
        packed = self.qkv(self.norms[0](x)).split(WIDTH, 2)
        q, k, v = (part.view(batch, length, HEADS, -1).transpose(1, 2) for part in packed)
        if self.flash:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(self.triangle[:, :, :length, :length] == 0, -math.inf)
            mixed = self.dropout(F.softmax(scores, -1)) @ v
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(x.shape))
        return x + self.mlp(self.norms[1](x))


def gpt2_like(flash):
    blocks = (Gpt2Block(flash) for _ in range(2))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.weight = 1e-5, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        factor = torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + self.eps)
        return (wide(x) * factor).type_as(x) * self.weight


class LlamaBlock(nn.Module):
    """Complex rotations, a cache written by slices, and attention spelled out."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([Norm(), Norm()])
        widths = (HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, WIDTH, 96, 96)
        self.q, self.k, self.v, self.out, self.gate, self.up = (
            nn.Linear(WIDTH, width, bias=False) for width in widths
        )
        self.down = nn.Linear(96, WIDTH, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(2, POSITIONS, KV_HEADS, HEAD_SIZE))

    def forward(self, x, start, turns, mask):
        def rotated(heads):
            numbers = torch.view_as_complex(wide(heads).reshape(*heads.shape[:-1], -1, 2))
            return torch.view_as_real(numbers * turns[None, :, None]).flatten(3).type_as(heads)

        def repeated(cache):
            spread = cache[:batch, :end, :, None].expand(-1, -1, -1, HEADS // KV_HEADS, -1)
            return spread.reshape(batch, end, HEADS, HEAD_SIZE).transpose(1, 2)

        batch, length, _ = x.shape
        normed, end = self.norms[0](x), start + length
        q, k, v = (f(normed).view(batch, length, -1, HEAD_SIZE) for f in (self.q, self.k, self.v))
        self.keys[:batch, start:end], self.values[:batch, start:end] = rotated(k), v
        scores = rotated(q).transpose(1, 2) @ repeated(self.keys).transpose(2, 3)
        scores = scores / math.sqrt(HEAD_SIZE)
        scores = scores if mask is None else scores + mask
        mixed = F.softmax(wide(scores), -1).type_as(q) @ repeated(self.values)
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(x.shape))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class LlamaLike(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks, self.norm = nn.ModuleList([LlamaBlock(), LlamaBlock()]), Norm()
        angles = torch.outer(torch.arange(POSITIONS), 0.5 ** torch.arange(HEAD_SIZE // 2))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens, start=0):
        x, length, mask = self.embedding(tokens), tokens.shape[1], None
        turns = self.turns.to(x.device)[start : start + length]
        if length > 1:
            future = torch.full((length, length), -math.inf, device=x.device).triu(1)
            mask = torch.hstack([future.new_zeros(length, start), future]).type_as(x)
        for block in self.blocks:
            x = block(x, start, turns, mask)
        return self.head(self.norm(x))
