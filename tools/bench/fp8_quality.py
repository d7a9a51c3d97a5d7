"""The PSNR of an image autoencoder's decoder with `precision` fp8, against f32. Needs no GPU.

The decoder's graph is rewritten as by the backend, and plain PyTorch runs each fused layer with the
same scales and roundings, but sums in f32. No cost model is asked: every layer that may move to fp8
does. Needs diffusers, scikit-image, and `kiln` installed or on PYTHONPATH.
"""

import argparse
import copy
import sys
from pathlib import Path

import diffusers
import skimage.data
import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[2] / "tests/bindings/python/pytorch"))
from plain import always_gains, rewritten  # type: ignore[import-not-found]

PHOTOS = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "hubble_deep_field",
    "immunohistochemistry",
    "retina",
    "camera",
)


def photograph(name: str, size: int) -> Tensor:
    """Its middle, in [-1, 1]."""
    pixels = torch.from_numpy(getattr(skimage.data, name)())
    pixels = pixels.movedim(2, 0) if pixels.dim() == 3 else pixels.expand(3, -1, -1)
    top, left = (max(0, each - size) // 2 for each in pixels.shape[1:])
    return pixels[None, :, top : top + size, left : left + size] / 127.5 - 1


def psnr(image: Tensor, reference: Tensor) -> float:
    return float(10 * (4 / (image.float() - reference).square().mean()).log10())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", nargs="*", default=PHOTOS, help="of skimage.data")
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="a name or a folder")
    parser.add_argument("--size", type=int, default=256, help="the crops' height and width")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--least", type=float, default=45, help="the dB that each must reach")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    autoencoder = diffusers.AutoencoderKL.from_pretrained(options.model).requires_grad_(False)
    decoder = nn.Sequential(autoencoder.post_quant_conv or nn.Identity(), autoencoder.decoder)
    dtype = getattr(torch, options.dtype)
    narrow = copy.deepcopy(decoder).to(dtype)
    ours = rewritten(
        lambda weights, latents: torch.func.functional_call(narrow, weights, latents),
        fp8=always_gains,
    )
    figures = []
    for name in options.photos:
        latents = autoencoder.encode(photograph(name, options.size)).latent_dist.mode()
        figures.append(psnr(ours.call(narrow.state_dict(), latents.to(dtype)), decoder(latents)))
        print(f"{name:22}{figures[-1]:5.1f} dB", flush=True)
    moved = sum(note.fused.startswith("fp8") for note in ours.notes)
    print(f"{moved} of {len(ours.notes)} convolutions ran in fp8")
    return 0 if moved and all(figure >= options.least for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
