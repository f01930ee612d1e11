"""The encoders and heads by name. These names, and those of their submodules, are part of the stored format."""

from dataclasses import replace

from mir_jax.models.encoders.base import EncoderConfig
from mir_jax.models.encoders.resnet import ResNetConfig
from mir_jax.models.encoders.swin import SwinConfig
from mir_jax.models.heads.base import HeadKind, HeadSpec
from mir_jax.models.heads.casm import CANET_SPEC, EHNET_SPEC
from mir_jax.models.heads.classifier import create_classifier_spec
from mir_jax.models.heads.decoders import ASPP, PyramidPooling, SignedASPP, UPerDecoder
from mir_jax.models.heads.interaction import LiteralInteraction
from mir_jax.models.heads.ridge import RIDGE_SPEC
from mir_jax.models.heads.segtoken import create_segtoken_spec

__all__ = ["BACKBONES", "HEADS", "HeadKind", "HeadSpec"]


def _make_nano(config: EncoderConfig) -> EncoderConfig:
    """Give a tiny encoder, for tests and the demo, a narrow head and a high learning rate."""
    return replace(config, head_width=32, learning_rate=5e-4, unroll_scans=False)


_SWIN_T = SwinConfig(
    width=96,
    depths=(2, 2, 6, 2),
    head_counts=(3, 6, 12, 24),
    drop_path_rate=0.3,
    weights="microsoft/swin-tiny-patch4-window7-224",
)
BACKBONES: dict[str, EncoderConfig] = {
    "swin-s": replace(_SWIN_T, depths=(2, 2, 18, 2), weights="timm/swin_small_patch4_window7_224.ms_in1k"),
    "swin-t": _SWIN_T,
    "swin-nano": _make_nano(
        SwinConfig(width=16, depths=(2, 2, 2, 2), head_counts=(1, 2, 4, 8), drop_path_rate=0.0, weights="none")
    ),
    # The original ImageNet weights. Newer recipes give weights ten times as large, which the papers' rates hardly move.
    "resnet-101": ResNetConfig(depths=(3, 4, 23, 3), weights="timm/resnet101.tv_in1k"),
    "resnet-50": ResNetConfig(depths=(3, 4, 6, 3), weights="timm/resnet50.tv_in1k"),
    "resnet-18": ResNetConfig(
        depths=(2, 2, 2, 2), bottleneck=False, weights="timm/resnet18.tv_in1k", head_width=128, learning_rate=2e-4
    ),
    "resnet-nano": _make_nano(ResNetConfig(width=8, depths=(1, 1, 2, 1), bottleneck=False, weights="none")),
}

HEADS: dict[str, HeadSpec] = {
    "segtoken": create_segtoken_spec(),
    "deeplabv3": create_classifier_spec(ASPP, stride=16, encoder_stride=16),
    "upernet": create_classifier_spec(UPerDecoder, stride=4, auxiliary_loss_weight=0.4),
    "pspnet": create_classifier_spec(PyramidPooling, stride=8, encoder_stride=8),
    "segtoken-b": create_segtoken_spec(block=LiteralInteraction),
    "segtoken-deeplabv3": create_segtoken_spec(ASPP, encoder_stride=16),
    "segtoken-pspnet": create_segtoken_spec(PyramidPooling, encoder_stride=8),
    "pifs": create_classifier_spec(SignedASPP, stride=16, encoder_stride=16, cosine=True),
    "cosine": create_classifier_spec(ASPP, stride=16, encoder_stride=16, cosine=True),
    "ehnet": EHNET_SPEC,
    "canet": CANET_SPEC,
    "ridge": RIDGE_SPEC,
}
