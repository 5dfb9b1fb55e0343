"""The image models of timm."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tcri_lightning.backbones.base import Backbone
from tcri_lightning.backbones.cnn import are_photographs
from tcri_lightning.core.spec import Spec
from tcri_lightning.errors import UserError, import_extra, require, unknown

PREFIX = "timm/"
FEW_PATCHES = 256
"""Up to so many, a CPU's plain products in bfloat16 are faster than its fused attention."""
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def pretrained_config(name: str) -> Any:
    """What timm knows of a model's pretraining. The name may have our prefix."""
    timm, name = import_extra("timm", "images"), name.removeprefix(PREFIX)
    if name not in timm.list_pretrained() and name not in timm.list_models():
        raise unknown("timm model", name, timm.list_pretrained())
    return timm.get_pretrained_cfg(name)


def _remedy(config: Any, side: int) -> str:
    """What to do about a model that cannot be loaded."""
    own, lines = max(config.input_size[1:]), []
    if config.fixed_input_size and side != own:
        lines.append(f"It was made for images of {own} pixels, not {side}: leave image_size unset.")
    hub = config.hf_hub_id and f"model.safetensors from https://huggingface.co/{config.hf_hub_id}"
    if source := hub or config.url:
        lines.append(
            f"To supply the weights by hand, save {source} anywhere, and give its path in "
            "--model.backbone_args.weights or, for a frozen backbone, --data.frozen_weights."
        )
    return "\n".join(lines) or "It has no weights: set --model.backbone_args.pretrained false."


class Timm(nn.Module):
    """A timm model without its classifier, for images in [0, 1], with its own normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        input_shape: list[int],
        pretrained: bool = True,
        weights: str | None = None,
        freeze_batchnorm: bool = True,
    ) -> None:
        super().__init__()
        timm = import_extra("timm", "images")
        require(len(input_shape) == 3, f"timm/{name} takes images. Use mlp or linear.")
        config = pretrained_config(name)
        options: dict[str, Any] = {"num_classes": 0, "in_chans": input_shape[0]}
        if config.fixed_input_size:
            options["img_size"] = tuple(input_shape[1:])
        if weights:
            options["pretrained_cfg_overlay"] = {"file": weights}
        try:
            self.model = timm.create_model(name, pretrained=pretrained, **options)
        except Exception as error:  # The hub's client and the file readers share no base class.
            raise UserError(
                f"Cannot load timm/{name}: {str(error).strip().splitlines()[0][:200]}\n"
                + _remedy(config, input_shape[1])
            ) from error
        for key in ("mean", "std"):
            values = torch.tensor(self.model.pretrained_cfg[key])
            values = values if len(values) == input_shape[0] else values.mean()
            self.register_buffer(key, values.reshape(-1, 1, 1))
        self.freeze_batchnorm = freeze_batchnorm and pretrained

    def train(self, mode: bool = True) -> "Timm":
        super().train(mode)
        for module in self.modules():
            if self.freeze_batchnorm and isinstance(module, _BATCH_NORMS):
                module.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.model((x - self.mean) / self.std)
        return features


def streamline(network: nn.Module, cpu_bfloat16: bool) -> None:
    """Speed up the vision transformers in a network that is only read, and never exported."""
    plain = import_extra("timm.models.vision_transformer", "images")
    modules: list[Any] = list(network.modules())
    for model in modules:
        if type(model) is not plain.VisionTransformer:
            continue
        last = model.blocks[-1]
        if model.global_pool == "token" and type(last) is plain.Block:
            # The features are the first token's, and no later layer mixes the others into it.
            last.mlp.register_forward_pre_hook(lambda _, given: given[0][:, :1])
        for part in model.blocks.modules() if cpu_bfloat16 else ():
            if isinstance(part, nn.Linear):
                part.bfloat16()  # Autocast would, for every batch.
            elif type(part) is plain.Attention and model.patch_embed.num_patches <= FEW_PATCHES:
                part.fused_attn = False
                # What all keys share changes no attention, but would use up the products' digits.
                part.k_norm.register_forward_hook(lambda *call: call[-1] - call[-1].mean(-2, True))


class TimmBackbone(Backbone):
    """The default for photographs."""

    family = "timm"
    network = Timm
    lr = 5e-5
    averages = True
    space: ClassVar = {"lr": {"log": [1e-05, 0.0003]}, "weight_decay": {"log": [1e-06, 0.01]}}

    @classmethod
    def answers_to(cls, name: str) -> bool:
        return name.startswith(PREFIX)

    @classmethod
    def default_for(cls, spec: Spec) -> str | None:
        return f"{PREFIX}resnet18.a1_in1k" if are_photographs(spec) else None

    def given(self, input_shape: list[int], outputs: int) -> dict[str, Any]:
        named = {"name": self.name.removeprefix(PREFIX)} if self.answers_to(self.name) else {}
        return super().given(input_shape, outputs) | named

    def arguments(self, download: bool) -> dict[str, Any]:
        return self.args if download else self.args | {"pretrained": False, "weights": None}
