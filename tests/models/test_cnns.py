"""The CNN models: last stride, sizes, pretrained weights and backbone errors."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from reidzoo import ReidError, build_model


@pytest.mark.parametrize("backbone", ["resnet18", "test_resnet", "mobilenetv3_small_050", "regnetx_002"])
@pytest.mark.parametrize(("last_stride", "size"), [(1, (4, 2)), (2, (2, 1))])
def test_last_stride_sets_the_final_map_size(backbone, last_stride, size):
    model = build_model("bot", pretrained=False, backbone=backbone, last_stride=last_stride, image_size=[64, 32])
    assert model.backbone.forward_features(torch.zeros(1, 3, 64, 32)).shape[2:] == size
    assert all(layer.dilation == (1, 1) for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [("osnet_x1_0", 2_169_508), ("osnet_x0_75", 1_285_754), ("osnet_x0_5", 630_034), ("osnet_x0_25", 201_864)],
)
def test_osnet_parameter_count(name, parameter_count, caplog):
    model = build_model(name, pretrained=False)
    embedding = model(torch.randn(2, 3, 64, 32))["embedding"]
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count
    assert embedding.shape == (2, 512)
    assert embedding.min() >= 0
    assert "starts from scratch" in caplog.text


def test_pretrained_weights_load_from_a_file():
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), "imagenet.safetensors")
    model = build_model("bot", backbone="test_resnet.r160_in1k", pretrained="imagenet.safetensors")
    assert torch.equal(model.backbone.conv1[0].weight, source.conv1[0].weight)


def test_failed_download_raises_error_with_hint(monkeypatch):
    def raise_network_error(*arguments, **keywords):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_network_error)
    with pytest.raises(ReidError, match=r"no network.*model\.pretrained=FILE.*model\.pretrained=false"):
        build_model("bot", preset="small")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("osnet_x0_25", {"pretrained": True, "variant": "ain"}, "no ImageNet weights to download"),
        ("osnet_x0_25", {"pretrained": "absent.pth"}, "no checkpoint at absent.pth"),
        ("bot", {"pretrained": "absent.pth"}, "is not a file"),
        ("bot", {"backbone": "resnett50"}, "Did you mean 'resnet50'"),
        ("bot", {"backbone": "resnet50.tv_1k"}, "Did you mean 'resnet50.tv_in1k'"),
        ("bot", {"backbone": "hf-hub:someone/resnet50"}, "plain timm name"),
        ("bot", {"backbone": "test_vit"}, "a model for transformer backbones"),
        ("vit", {"backbone": "densenet121"}, "a model for CNN backbones"),
        ("gltt", {"backbone": "test_resnet"}, "a model for CNN backbones"),
    ],
)
def test_invalid_backbone_raises_error_with_hint(name, options, message):
    with pytest.raises(ReidError, match=message):
        build_model(name, **{"pretrained": False, **options})
