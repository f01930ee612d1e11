"""MiR in plain PyTorch: the parity reference and the speed baseline.

It shares no code with `mir_jax`. The backbone has timm's parameter names and MMSegmentation's window padding.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW = 7
TOKEN_CHANNELS = 7
IGNORE = 255


class SwinConfig(NamedTuple):
    width: int
    depths: tuple[int, ...]
    head_counts: tuple[int, ...]
    drop_path_rate: float
    head_width: int  # of the segmentation head


SWIN_CONFIGS = {
    "swin-s": SwinConfig(96, (2, 2, 18, 2), (3, 6, 12, 24), 0.3, 512),
    "swin-t": SwinConfig(96, (2, 2, 6, 2), (3, 6, 12, 24), 0.3, 512),
    "swin-nano": SwinConfig(16, (2, 2, 2, 2), (1, 2, 4, 8), 0.0, 32),
}


def drop_path(x: Tensor, rate: float, training: bool) -> Tensor:
    if not training or not rate:
        return x
    return x * ((torch.rand(len(x), 1, 1, 1, device=x.device) >= rate) / (1 - rate)).to(x.dtype)


def partition_windows(x: Tensor) -> Tensor:
    """Reshape (batch, y, x, channel) to (batch, window, cell, channel)."""
    batch_size, height, width, channel_count = x.shape
    x = x.view(batch_size, height // WINDOW, WINDOW, width // WINDOW, WINDOW, channel_count)
    return x.transpose(2, 3).reshape(batch_size, -1, WINDOW**2, channel_count)


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int, shift: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.shift = shift
        self.fused = False  # whether to use scaled_dot_product_attention
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn((2 * WINDOW - 1) ** 2, head_count))
        cells = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
        offsets = cells[:, None] - cells[None] + WINDOW - 1
        self.register_buffer("index", offsets[..., 0] * (2 * WINDOW - 1) + offsets[..., 1], persistent=False)

    def _get_region_indices(self, length: int, device: torch.device) -> Tensor:
        """Number the three regions along one axis of a shifted map. Attention stays within a region."""
        positions = torch.arange(length, device=device)
        return (positions >= length - WINDOW).long() + (positions >= length - self.shift).long()

    def forward(self, x: Tensor) -> Tensor:
        batch_size, height, width, channel_count = x.shape
        x = F.pad(x, (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
        _, padded_height, padded_width, _ = x.shape
        bias = self.relative_position_bias_table[self.index].permute(2, 0, 1)[None]
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
            rows = self._get_region_indices(padded_height, x.device)
            columns = self._get_region_indices(padded_width, x.device)
            regions = partition_windows((3 * rows[:, None] + columns)[None, :, :, None])[0]
            bias = bias - 100.0 * (regions != regions.transpose(1, 2))[:, None]
        qkv = self.qkv(partition_windows(x))
        qkv = qkv.view(batch_size, -1, WINDOW**2, 3, self.head_count, channel_count // self.head_count)
        query, key, value = qkv.permute(3, 0, 1, 4, 2, 5)
        if self.fused:
            mask = bias.to(query.dtype)
            if self.shift:
                mask = mask.expand(*query.shape[:3], -1, -1).flatten(0, 1)
            x = F.scaled_dot_product_attention(
                query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), mask.contiguous()
            )
        else:
            x = ((query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2) + bias).softmax(-1) @ value
        window_shape = (batch_size, padded_height // WINDOW, padded_width // WINDOW, WINDOW, WINDOW, channel_count)
        x = self.proj(x.transpose(-2, -3).reshape(window_shape))
        x = x.transpose(2, 3).reshape(batch_size, padded_height, padded_width, channel_count)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        return x[:, :height, :width]


class SwinBlock(nn.Module):
    def __init__(self, width: int, head_count: int, shift: int, drop_path_rate: float) -> None:
        super().__init__()
        self.drop_path_rate = drop_path_rate
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, head_count, shift)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + drop_path(self.attn(self.norm1(x)), self.drop_path_rate, self.training)
        return x + drop_path(self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(x)))), self.drop_path_rate, self.training)


class PatchMerging(nn.Module):
    def __init__(self, output_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(2 * output_width)
        self.reduction = nn.Linear(2 * output_width, output_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        x = torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)
        return self.reduction(self.norm(x))


class Swin(nn.Module):
    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        rates = iter(torch.linspace(0, config.drop_path_rate, sum(config.depths)).tolist())
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, config.width, 4, 4), "norm": nn.LayerNorm(config.width)})
        self.layers = nn.ModuleList()
        for stage, (depth, head_count) in enumerate(zip(config.depths, config.head_counts, strict=True)):
            width = config.width * 2**stage
            blocks = [SwinBlock(width, head_count, WINDOW // 2 * (index % 2), next(rates)) for index in range(depth)]
            downsample = PatchMerging(width) if stage else nn.Identity()
            self.layers.append(nn.ModuleDict({"downsample": downsample, "blocks": nn.Sequential(*blocks)}))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.patch_embed.norm(self.patch_embed.proj(images).permute(0, 2, 3, 1))
        feature_maps = []
        for layer in self.layers:
            x = layer.blocks(layer.downsample(x))
            feature_maps.append(x)
        return feature_maps


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Bottleneck(nn.Module):
    """1x1, 3x3 in `width` groups, then 1x1. It is the projection at `ratio` 1, and the FFN at `ratio` 4."""

    def __init__(self, width: int, ratio: int, epsilon: float) -> None:
        super().__init__()
        hidden_width = ratio * width
        self.conv1 = nn.Conv2d(width, hidden_width, 1)
        self.norm1 = ChannelNorm(hidden_width, epsilon)
        self.conv2 = nn.Conv2d(hidden_width, hidden_width, 3, padding=1, groups=width)
        self.norm2 = ChannelNorm(hidden_width, epsilon)
        self.conv3 = nn.Conv2d(hidden_width, width, 1)
        self.norm3 = ChannelNorm(width, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.norm1(self.conv1(x)))
        return self.norm3(self.conv3(F.gelu(self.norm2(self.conv2(x)))))


class Interaction(nn.Module):
    def __init__(self, width: int, drop_path_rate: float) -> None:
        super().__init__()
        self.drop_path_rate = drop_path_rate
        self.proj_in = Bottleneck(width, 1, 1e-6)
        self.mix = nn.Conv2d(width, width, 1)
        self.proj_out = Bottleneck(width, 1, 1e-6)
        self.ffn = Bottleneck(width, 4, 1e-5)

    def forward(self, x: Tensor) -> Tensor:
        x = x + drop_path(self.proj_out(self.mix(self.proj_in(x))), self.drop_path_rate, self.training)
        return F.gelu(x + drop_path(self.ffn(x), self.drop_path_rate, self.training))


class ConvBlock(nn.Module):
    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.norm1 = ChannelNorm(TOKEN_CHANNELS, 1e-6)
        self.conv1 = nn.Conv2d(TOKEN_CHANNELS, TOKEN_CHANNELS, 3, padding=1)
        self.norm2 = ChannelNorm(TOKEN_CHANNELS, 1e-6)
        self.conv2 = nn.Conv2d(TOKEN_CHANNELS, output_count, 3, padding=1)
        self.skip = nn.Conv2d(TOKEN_CHANNELS, output_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(F.gelu(self.norm2(self.conv1(F.gelu(self.norm1(x)))))) + self.skip(x)


class MiR(nn.Module):
    """Swin and the SegToken head.

    Args:
        backbone: A key of `SWIN_CONFIGS`.
        step_class_counts: The number of classes that each step adds. The first step also emits background.
        crop: The side in pixels of the images that the tokens are sized for.
    """

    def __init__(self, backbone: str, step_class_counts: tuple[int, ...], crop: int) -> None:
        super().__init__()
        config = SWIN_CONFIGS[backbone]
        stage_widths = [config.width * 2**stage for stage in range(4)]
        token_shape = (1, TOKEN_CHANNELS, crop // 16, crop // 16)
        self.backbone = Swin(config)
        self.norms = nn.ModuleList(map(nn.LayerNorm, stage_widths))
        self.fuse = nn.Conv2d(sum(stage_widths), config.head_width, 1)
        blocks = (Interaction(config.head_width + TOKEN_CHANNELS, 0.1 * index / 3) for index in range(4))
        self.interactions = nn.Sequential(*blocks)
        self.tokens = nn.ParameterList(0.02 * torch.randn(token_shape) for _ in step_class_counts)
        self.outputs = nn.ModuleList(ConvBlock(count + (index == 0)) for index, count in enumerate(step_class_counts))

    def forward(self, images: Tensor) -> Tensor:
        """Return logits at the resolution of `images`."""
        batch_size = len(images)
        maps = [norm(x).permute(0, 3, 1, 2) for norm, x in zip(self.norms, self.backbone(images), strict=True)]
        grid = maps[2].shape[2:]
        features = self.fuse(torch.cat([F.interpolate(x, grid, mode="bilinear") for x in maps], 1))
        inputs = []
        for token in self.tokens:
            resized = token if token.shape[2:] == grid else F.interpolate(token, grid, mode="bicubic")
            inputs.append(torch.cat([resized.to(features.dtype).expand(batch_size, -1, -1, -1), features], 1))
        tokens = self.interactions(torch.cat(inputs).contiguous(memory_format=torch.channels_last))[:, :TOKEN_CHANNELS]
        logits = torch.cat([block(x) for block, x in zip(self.outputs, tokens.split(batch_size), strict=True)], 1)
        return F.interpolate(logits.float().contiguous(), images.shape[2:], mode="bilinear")


def compute_mir_losses(logits: Tensor, teacher_logits: Tensor | None, labels: Tensor) -> dict[str, Tensor]:
    """Compute MiR's weighted terms with confidence weighting. All shapes are static, so it compiles as one graph.

    Args:
        logits: The student's, with shape (batch, channel, y, x).
        teacher_logits: The teacher's, or None in the first step.
        labels: Channel indices, or `IGNORE`.
    """
    old_count = 1 if teacher_logits is None else teacher_logits.shape[1]
    log_probabilities = logits.log_softmax(1)
    label_terms = torch.cat([log_probabilities[:, :old_count].logsumexp(1, keepdim=True), log_probabilities[:, 1:]], 1)
    losses = F.nll_loss(label_terms, labels, ignore_index=IGNORE, reduction="none")

    is_new = (labels >= old_count) & (labels != IGNORE)
    is_above = is_new & (losses > (0.9 if teacher_logits is None else 0.5))
    min_count = labels.numel() // 8
    hard_count = torch.minimum(is_new.sum(), is_above.sum().clamp(min=min_count))
    top_sum = torch.where(is_new, losses, -1).flatten().topk(min_count, sorted=False).values.clamp(min=0).sum()
    hard_sum = torch.where(is_above.sum() > min_count, torch.where(is_above, losses, 0).sum(), top_sum)
    terms = {
        "ce": 0.5 * losses.sum() / (labels != IGNORE).sum().clamp(min=1),
        "hard": 0.5 * hard_sum / hard_count.clamp(min=1),
    }
    if teacher_logits is not None:
        targets = teacher_logits.softmax(1)
        background = torch.cat([log_probabilities[:, :1], log_probabilities[:, old_count:]], 1).logsumexp(
            1, keepdim=True
        )
        distillation = -(targets * torch.cat([background, log_probabilities[:, 1:old_count]], 1)).sum(1)
        one_hot_variance = (old_count - 1) / old_count**2
        confidence = (targets - 1 / old_count).square().mean(1) / one_hot_variance
        terms["kd"] = 10 * (confidence * distillation).mean()
    return terms
