"""Whether a model runs on the Triton kernels. All ranks decide together, and alike."""

import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tprank.backends.device import Device
from tprank.batch import Capacity
from tprank.errors import StartupError
from tprank.kernels.interface import STORAGE
from tprank.models.blueprint import Blueprint
from tprank.parallel.group import Group
from tprank.settings import Settings, Weights
from tprank.terminal import first_line
from tprank.worker import startup

if TYPE_CHECKING:
    from tprank.backends.triton.self_check import Checked

logger = logging.getLogger(__name__)


def uncovered(blueprint: Blueprint, capacity: Capacity, weights: Weights) -> str | None:
    """What the Triton kernels lack for this model, if anything."""
    if blueprint.path != "native":
        return "they cover only the native families"
    if blueprint.kind != "decoder":
        return f"they cover only decoders, and this model is an {blueprint.kind}"
    if capacity.tiles:
        return "they don't cover vision-language models"
    if capacity.state_slots:
        return "they don't cover recurrent layers"
    if blueprint.is_sparse:
        return "they don't cover sparse attention"
    if quantised := sorted(set(startup.weight_bytes(blueprint, weights)) - set(STORAGE)):
        return f"they cover only float weights, and these are {quantised[0]}"
    return None


def choose_triton(
    group: Group,
    settings: Settings,
    device: Device,
    blueprint: Blueprint,
    lack: str | None,
    dtype: str,
    kv_dtype: str,
    *,
    is_draft: bool = False,
) -> "Checked | None":
    """The checked kernels. None means torch, with a warning, which `--kernels triton` allows only a draft model."""
    checked = None
    if lack is None:
        found = _checked(device, blueprint, dtype, kv_dtype)
        checked = None if isinstance(found, str) else found
        everyone = group.exchange([None, checked.digest] if checked else [found, None])
        lack = next((f"on rank {rank}, {fault}" for rank, (fault, _) in enumerate(everyone) if fault), None)
        if lack is None and len({digest for _, digest in everyone}) > 1:
            lack = "the ranks' GPUs or versions of Triton round differently"
    if lack is None:
        if checked and checked.tiles.single and group.rank == 0:
            logger.warning("the matmul's tiles round differently on this GPU, so all take one tile, which is slower")
        return checked
    if is_draft:
        if group.rank == 0:
            logger.warning("the draft model runs on torch and not on the Triton kernels, since %s", lack)
        return None
    if settings.kernels == "triton":
        raise StartupError(f"the Triton kernels can't run this model: {lack}; use --kernels torch")
    if group.rank == 0:
        logger.warning(
            "torch computes in place of the Triton kernels, since %s. That is slower, and not deterministic: a "
            "request's output may depend on its batch and on the number of ranks",
            lack,
        )
    return None


def _checked(device: Device, blueprint: Blueprint, dtype: str, kv_dtype: str) -> "Checked | str":
    """This rank's kernels, or why it has none."""
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    import torch

    if device.type == "cuda" and torch.cuda.get_device_capability(device.name)[0] < 8:
        return f"the GPU ({torch.cuda.get_device_name(device.name)}) is older than Ampere"
    from tprank.backends.triton.self_check import KernelFault, Needs, check
    from tprank.kernels.triton.common import INTERPRETED

    if bool(INTERPRETED) != (device.type == "cpu"):
        return "they need either --device cuda or TRITON_INTERPRET=1, and not both"
    has_experts = bool(blueprint.replicated)
    needs = Needs(getattr(torch, dtype), kv_dtype, blueprint.attentions, has_experts, blueprint.vocab_size)
    try:
        return check(torch.device(device.name), needs)
    except KernelFault as fault:
        return str(fault)
    except Exception as error:  # Triton has many ways to fail: no C compiler, a full cache, too little shared memory
        failure = f"Triton fails ({type(error).__name__}: {first_line(error)})"
        if not device.is_usable():
            raise StartupError(f"{failure}, and has left the GPU unusable; use --kernels torch") from error
        return failure
