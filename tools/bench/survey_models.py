"""The models whose layers the survey collects. All are built from configs, with no weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

IMAGE, LARGE_IMAGE, CLIP = (1, 3, 224, 224), (1, 3, 512, 512), (1, 16, 3, 224, 224)
WAVE = 1, 160000  # ten seconds of speech


class Model(NamedTuple):
    name: str
    run: Callable[[], object]  # builds the model, and calls it on one example


def call(build: Callable[[], Any], *shapes: tuple[int, ...], part: str = "") -> None:
    model = build().eval()
    for name in filter(None, part.split(".")):
        model = getattr(model, name)
    model(*map(torch.empty, shapes))


def timm_models() -> Iterator[Model]:
    """A few sizes of each family, and more of the large families."""
    import timm

    def run(name: str) -> None:
        model = timm.create_model(name).eval()
        model(torch.empty(1, *model.pretrained_cfg["input_size"]))

    for family in timm.list_modules():
        published = timm.list_models(module=family, pretrained=True, exclude_filters="test_*")
        names = list(dict.fromkeys(name.partition(".")[0] for name in published))
        # A plain transformer has one convolution, however large it is.
        count = 2 if family in ("vision_transformer", "eva") else 1 + len(names) // 8
        for index in range(count if names else 0):
            name = names[(2 * index + 1) * len(names) // (2 * count)]
            yield Model(name, partial(run, name))


def torchvision_models() -> Iterator[Model]:
    from torchvision import models

    def each(module: object, *shapes: tuple[int, ...], **options: None) -> Iterator[Model]:
        for name in models.list_models(module):
            yield Model(name, partial(call, partial(models.get_model, name, **options), *shapes))

    def detect(name: str) -> None:
        model = models.get_model(name, weights_backbone=None).eval()
        features = model.backbone(torch.empty(1, 3, *(model.transform.fixed_size or (800, 1216))))
        (model.rpn.head if hasattr(model, "rpn") else model.head)(list(features.values()))

    for name in (
        *("alexnet", "vgg16", "googlenet", "squeezenet1_1", "resnet18", "resnet50", "densenet121"),
        *("resnext50_32x4d", "wide_resnet50_2", "shufflenet_v2_x1_0", "mnasnet1_0", "mobilenet_v2"),
        *("mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "vit_b_32"),
    ):
        yield Model(name, partial(call, partial(models.get_model, name), IMAGE))
    yield from each(models.segmentation, (1, 3, 520, 520), weights_backbone=None)
    yield from each(models.video, (1, 3, 16, 224, 224))
    yield from each(models.optical_flow, (1, 3, 368, 496), (1, 3, 368, 496))
    for name in models.list_models(models.detection):
        yield Model(name, partial(detect, name))


def torchaudio_models() -> Iterator[Model]:
    from torchaudio import models, transforms

    def conformer() -> None:
        layer = models.Conformer(256, 4, 1024, 1, 31).conformer_layers[0]
        layer.conv_module.eval()(torch.empty(1, 400, 256))

    def resample(old: int, new: int) -> None:
        transforms.Resample(old, new)(torch.empty(1, 10 * old))

    stems = ["drums", "bass", "other", "vocals"]
    wave_rnn = partial(models.WaveRNN, [5, 5, 8], 512, 200)
    for name, build, shape, part in (
        ("wav2vec2_base", models.wav2vec2_base, WAVE, ""),
        ("hubert_large", models.hubert_large, WAVE, ""),
        ("wav2letter", models.Wav2Letter, (1, *WAVE), ""),
        ("conv_tasnet", models.conv_tasnet_base, (1, 1, 32000), ""),
        ("hdemucs_high", partial(models.hdemucs_high, stems), (1, 2, 441000), ""),
        ("squim_objective", models.squim_objective_base, WAVE, "encoder"),
        ("tacotron2", models.Tacotron2, (1, 80, 800), "postnet"),
        ("wavernn", wave_rnn, (1, 128, 100), "upsample"),
    ):
        yield Model(name, partial(call, build, shape, part=part))
    yield Model("conformer", conformer)
    for old, new in (44100, 16000), (48000, 16000), (16000, 24000):
        yield Model(f"resample_{old}_{new}", partial(resample, old, new))


def transformers_models() -> Iterator[Model]:
    import transformers

    def run(kind: str, shape: tuple[int, ...], part: str = "") -> None:
        def build() -> torch.nn.Module:
            cls = getattr(transformers, kind)
            return cls(cls.config_class())

        call(build, shape, part=part)

    for kind, *rest in (
        ("Wav2Vec2Model", WAVE),
        ("Wav2Vec2ConformerModel", WAVE),
        ("Wav2Vec2BertModel", (1, 500, 160)),
        ("Data2VecAudioModel", WAVE),
        ("SEWModel", WAVE),
        ("MoonshineModel", WAVE, "encoder"),
        ("WhisperModel", (1, 80, 3000), "encoder"),
        ("Qwen2AudioEncoder", (1, 128, 3000)),
        ("Speech2TextModel", (1, 1000, 80), "encoder.conv"),
        ("ParakeetEncoder", (1, 1000, 80)),
        ("ASTModel", (1, 1024, 128)),
        ("ClapAudioModel", (1, 1, 1001, 64)),
        ("DacModel", (1, 1, 163840), "encoder"),
        ("DacModel", (1, 1024, 320), "decoder"),
        ("EncodecModel", (1, 1, 240000), "encoder"),
        ("EncodecModel", (1, 128, 750), "decoder"),
        ("MimiModel", (1, 1, 240000), "encoder"),
        ("MimiModel", (1, 512, 250), "decoder"),
        ("SpeechT5HifiGan", (1, 400, 80)),
        ("FastSpeech2ConformerHifiGan", (1, 860, 80)),
        ("VitsModel", (1, 192, 500), "decoder"),
        ("VideoMAEModel", CLIP),
        ("TimesformerModel", (1, 8, 3, 224, 224)),
        ("VivitModel", (1, 32, 3, 224, 224)),
        ("VJEPA2Model", (1, 16, 3, 256, 256), "encoder.embeddings"),
        ("CLIPVisionModel", IMAGE),
        ("SiglipVisionModel", IMAGE),
        ("Dinov2Model", (1, 3, 518, 518)),
        ("SamVisionModel", (1, 3, 1024, 1024)),
        ("SegformerForSemanticSegmentation", LARGE_IMAGE),
        ("UperNetForSemanticSegmentation", LARGE_IMAGE),
        ("MobileViTForSemanticSegmentation", LARGE_IMAGE),
        ("MobileNetV2ForSemanticSegmentation", (1, 3, 513, 513)),
        ("DPTForDepthEstimation", (1, 3, 384, 384)),
        ("DepthAnythingForDepthEstimation", (1, 3, 518, 518)),
        ("GLPNForDepthEstimation", (1, 3, 480, 640)),
        ("RTDetrModel", (1, 3, 640, 640)),
        ("DFineModel", (1, 3, 640, 640)),
        ("Swin2SRForImageSuperResolution", (1, 3, 128, 128)),
        ("SuperPointForKeypointDetection", (1, 1, 480, 640), "encoder"),
        ("ChameleonVQVAE", LARGE_IMAGE, "encoder"),
        ("JanusVQVAE", (1, 3, 384, 384), "encoder"),
        ("CvtModel", IMAGE),
        ("PvtV2Model", IMAGE),
    ):
        yield Model(kind, partial(run, kind, *rest))


LIBRARIES = {
    "torchvision": torchvision_models,
    "timm": timm_models,
    "torchaudio": torchaudio_models,
    "transformers": transformers_models,
}
