"""AWQ and GPTQ checkpoints, packed from the formats' definitions by code that shares nothing with tprank's."""

import json
import shutil
import zlib
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # of each nibble, from the lowest


def words(codes, columns=range(8)):
    """Each eight codes along the last dimension as one int32."""
    eights = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., column] * 16**nibble for nibble, column in enumerate(columns)).int()


@dataclass(frozen=True)
class Packer:
    method: str
    group_size: int = 32
    layout: str | None = None
    symmetric: bool = False
    order: str | None = None  # of activations: "shared" by all with as many inputs, or by "sibling"s, or each its "own"
    unconverted: tuple[str, ...] = ()
    head: bool = False
    gptqmodel: bool = False  # which signs the config, and takes the zero points' ones from whole words
    fields: dict = field(default_factory=dict)

    def config(self):
        common = {"quant_method": self.method, "bits": 4, "group_size": self.group_size, **self.fields}
        if self.method == "awq":
            return {"version": "GEMM", "zero_point": True, "modules_to_not_convert": self.unconverted, **common}
        layout = {"checkpoint_format": self.layout} if self.layout else {}
        meta = {"meta": {"quantizer": ["gptqmodel:7.3.4"]}} if self.gptqmodel else {}
        return {"desc_act": bool(self.order), "sym": self.symmetric, **layout, **meta, **common}

    def module(self, name, weight):
        """The tensors of a module with this weight [outputs, inputs], and the weight that they stand for."""
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if self.group_size == -1 else self.group_size)
        if self.order:
            seed = zlib.crc32({"own": name, "sibling": name.rpartition(".")[0], "shared": ""}[self.order].encode())
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        members = [weight[:, groups == group].float() for group in groups.unique()]
        low = torch.stack([member.amin(1) for member in members]).clamp(max=0)  # [groups, outputs]
        high = torch.stack([member.amax(1) for member in members]).clamp(min=0)
        if self.symmetric:
            low, high = torch.minimum(low, -high), torch.maximum(-low, high)
        scales = ((high - low) / 15).half()
        zeros = torch.full_like(low, 8) if self.symmetric else (-low / scales).round().clamp(0, 15)
        codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 15)  # [inputs, outputs]
        if self.method == "awq":
            tensors = {"qweight": words(codes, AWQ_COLUMNS), "qzeros": words(zeros, AWQ_COLUMNS)}
        else:
            tensors = {"qweight": words(codes.T).T, "qzeros": self._gptq_zeros(zeros), "g_idx": groups.int()}
        tensors = {f"{name}.{part}": tensor.contiguous() for part, tensor in (tensors | {"scales": scales}).items()}
        return tensors, ((codes - zeros[groups]) * scales[groups].float()).T

    def _gptq_zeros(self, zeros):
        if self.layout == "gptq_v2":
            return words(zeros)
        return words(zeros) - 0x11111111 if self.gptqmodel else words((zeros - 1) % 16)

    def __call__(self, folder):
        """Quantise the checkpoint in `folder`, and leave a float one of the same weights in folder/dequantised."""
        plain = shutil.copytree(folder, folder.with_suffix(".copy")).rename(folder / "dequantised")
        config, floats = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        packed = dict(floats)
        for key, weight in list(floats.items()):
            name = key.removesuffix(".weight")
            linear = (
                weight.ndim == 2
                and name != key
                and (".layers." in name or ".h." in name or (self.head and name == "lm_head"))
            )
            if not linear or name.endswith(self.unconverted):
                continue
            if self.method == "awq" and config["model_type"] == "gpt_bigcode" and name.endswith("mlp.c_proj"):
                # AWQ enlarges the weights of some inputs, and here divides the activation to make up for it.
                packed[name.replace("c_proj", "act.scales")] = factors = torch.linspace(0.5, 2, weight.shape[1]).half()
            else:
                factors = 1
            turned = config["model_type"] == "gpt2" and name != "lm_head"
            tensors, weight = self.module(name, (weight.T if turned else weight) * factors)
            floats[key] = (weight.T if turned else weight / factors).contiguous()
            packed |= tensors
            del packed[key]
        save_file(floats, plain / "model.safetensors", {"format": "pt"})
        save_file(packed, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": self.config()}))
