"""The cases in PyTorch.

A form is a `+`-separated list of options: `bfloat16` (autocast, channels-last tensors and fused AdamW), `last`
(channels-last tensors alone), `sdpa` (fused attention), `compile` (`torch.compile`) and `graphs` (CUDA graphs).
`float32` sets none, which is the paper's configuration.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.cases import MEAN, STD, Case, CompiledCase
from benchmarks.torch_ehnet import EHNet
from benchmarks.torch_mir import Attention, MiR, compute_mir_losses

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MEAN = torch.tensor(MEAN, device=DEVICE)[:, None, None]
_STD = torch.tensor(STD, device=DEVICE)[:, None, None]


def create_network(case: Case, step_count: int, form: str) -> nn.Module:
    """Create the network of `case` after `step_count` steps, with random weights, configured for `form`."""
    network = EHNet(step_count) if case.head == "ehnet" else MiR(case.backbone, (1,) * step_count, case.crop)
    network.to(DEVICE)
    for module in network.modules():
        if isinstance(module, Attention):
            module.fused = "sdpa" in form
    if "bfloat16" in form or "last" in form:
        network.to(memory_format=torch.channels_last)
    return network


def optimize_function(function: Callable, form: str) -> Callable:
    """Wrap `function` in autocast and `torch.compile`, as `form` specifies."""
    torch.backends.cudnn.benchmark = True
    function = torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in form)(function)
    if "compile" in form:
        return torch.compile(function, mode="reduce-overhead" if "graphs" in form else "default")
    return function


def normalize_images(images: Tensor) -> Tensor:
    return ((images - _MEAN) / _STD).contiguous(memory_format=torch.channels_last)


def _create_update(case: Case, form: str, images: Tensor, labels: Tensor) -> Callable[[], object]:
    student = create_network(case, case.step_count, form).train()
    teacher = None
    if case.step_count > 1:
        teacher = create_network(case, case.step_count - 1, form).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), 6e-5, fused="bfloat16" in form)

    def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
        inputs = normalize_images(images)
        with torch.no_grad():
            teacher_logits = teacher(inputs) if teacher else None
        return sum(compute_mir_losses(student(inputs), teacher_logits, labels.long()).values())

    optimized_loss = optimize_function(compute_loss, form)

    def run_update() -> None:
        optimizer.zero_grad()
        optimized_loss(images, labels).backward()
        optimizer.step()

    return run_update


def _create_inference(case: Case, form: str, images: Tensor) -> Callable[[], object]:
    network = create_network(case, case.step_count, form).eval()
    classify_pixels = optimize_function(lambda images: network(normalize_images(images)).max(1).indices.byte(), form)
    return torch.inference_mode()(lambda: classify_pixels(images))


def compile_case(case: Case, form: str) -> CompiledCase:
    """Set up `case`. If `form` has `compile`, the first call is made here and counts as the compile time."""
    images, labels = (torch.tensor(array, device=DEVICE) for array in case.generate_batch())
    run = _create_update(case, form, images, labels) if case.training else _create_inference(case, form, images)
    start = time.perf_counter()
    if "compile" in form:
        synchronize_device(run())
    return CompiledCase(run, time.perf_counter() - start)


def synchronize_device(result: object) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def get_peak_device_bytes() -> int | None:
    """Return the GPU's peak reserved memory, which includes CUDA graphs' pools, or None on a CPU."""
    return torch.cuda.max_memory_reserved() if DEVICE == "cuda" else None
