"""EHNet's inference on ResNet-50 in PyTorch. Like mir-jax, it computes once whatever does not depend on the class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 256
FEATURE_COUNT = 1536  # the channels of ResNet-50's second and third stages
PASS_COUNT = 5
PRIOR_WEIGHT = 20


def _create_conv(in_channels: int, out_channels: int, size: int = 3, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    """Create a convolution with "same" padding. Any batch norm is assumed to be folded into it."""
    return nn.Conv2d(in_channels, out_channels, size, stride, size // 2 * dilation, dilation)


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _create_conv(in_channels, width, 1),
            nn.ReLU(inplace=True),
            _create_conv(width, width, 3, stride, dilation),
            nn.ReLU(inplace=True),
            _create_conv(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if in_channels == 4 * width else _create_conv(in_channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def _create_stage(in_channels: int, width: int, depth: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    later_blocks = (Bottleneck(4 * width, width, 1, dilation) for _ in range(depth - 1))
    return nn.Sequential(Bottleneck(in_channels, width, stride, 1), *later_blocks)


class EHNet(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.early_stages = nn.Sequential(
            _create_conv(3, 64, 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            _create_stage(64, 64, 3),
            _create_stage(256, 128, 4, 2),
        )
        self.third_stage = _create_stage(512, 256, 6, 1, 2)
        self.query = _create_conv(FEATURE_COUNT, WIDTH, dilation=2)
        self.comparison = _create_conv(WIDTH, WIDTH, dilation=2)
        # Each class's embedding, already multiplied by the comparison's kernel.
        self.class_kernels = nn.Parameter(torch.randn(class_count, WIDTH, 3, 3))
        self.prototypes = _create_conv(FEATURE_COUNT, class_count, 1)
        self.prior_projection = _create_conv(2, WIDTH, 1)
        self.mask_projection = _create_conv(2, WIDTH)
        self.refinement = nn.ModuleList(_create_conv(WIDTH, WIDTH) for _ in range(6))
        dilated_convs = (_create_conv(WIDTH, WIDTH, dilation=dilation) for dilation in (6, 12, 18))
        self.atrous = nn.ModuleList([_create_conv(WIDTH, WIDTH, 1), *dilated_convs])
        self.pooled_branch = _create_conv(WIDTH, WIDTH, 1)
        self.pooled_merge = _create_conv(WIDTH, WIDTH, 1)
        self.atrous_merge = _create_conv(4 * WIDTH, WIDTH, 1)
        self.output = _create_conv(WIDTH, 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits at the resolution of `images`, with a constant 0 for background."""
        features = self.early_stages(images)
        features = torch.cat([features, self.third_stage(features)], 1)
        query_term = self.comparison(self.query(features).relu_())
        cosines = self.prototypes(F.normalize(features))
        largest, second_largest = cosines.topk(2, 1).values.relu().split(1, 1)
        logits = [torch.zeros_like(query_term[:, :1])]
        for kernel, cosine in zip(self.class_kernels, cosines.split(1, 1), strict=True):
            margin = cosine - torch.where(cosine == largest, second_largest, largest)
            prior = torch.cat([cosine, margin], 1)
            class_term = F.conv2d(torch.ones_like(cosine), kernel[:, None], padding=2, dilation=2)
            logits.append(self.segment_class((query_term + class_term + self.prior_projection(prior)).relu_(), prior))
        return F.interpolate(torch.cat(logits, 1).float(), images.shape[2:], mode="bilinear")

    def segment_class(self, features: Tensor, prior: Tensor) -> Tensor:
        """Refine one class's mask `PASS_COUNT` times, and return its log-odds."""
        feature_term = self.refinement[0](features)
        mask = torch.zeros_like(prior)
        for _ in range(PASS_COUNT):
            x = features + self.refinement[1]((feature_term + self.mask_projection(mask)).relu_())
            for index in (2, 4):
                x = x + self.refinement[index + 1](self.refinement[index](x.relu()).relu_())
            pooled = self.pooled_merge(self.pooled_branch(x.mean((2, 3), keepdim=True)).relu_())
            merged = self.atrous_merge(torch.cat([conv(x) for conv in self.atrous], 1).relu_())
            logits = self.output(merged.add_(pooled).relu_())
            log_odds = logits[:, 1:] - logits[:, :1] + PRIOR_WEIGHT * prior[:, 1:]
            mask = torch.cat([-log_odds, log_odds], 1).sigmoid()
        return log_odds
