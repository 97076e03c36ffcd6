"""Draws an image with the stable-diffusion.cpp in cyllama, from the models that diffusion_models.py wrote."""

import argparse
import sys
from pathlib import Path

from cyllama import sd  # type: ignore[import-not-found]

# The host's setting for each file that the folder may hold.
ROLES = {
    "z_image": "diffusion_model_path",
    "flux": "diffusion_model_path",
    "qwen3": "llm_path",
    "clip": "clip_l_path",
    "t5": "t5xxl_path",
    "vae": "vae_path",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", nargs="+", help="PPM files, each drawn anew in the same way")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--flash-attention", action="store_true")
    parser.add_argument("--start", help="a PPM file to redraw, which runs the VAE's encoder")
    arguments = parser.parse_args()

    sd.set_log_callback(lambda _level, text: print(text.rstrip(), file=sys.stderr))
    settings = sd.SDContextParams()
    # The host's threads spin while they wait, which starves tests that run beside them.
    settings.n_threads = 1
    settings.diffusion_flash_attn = arguments.flash_attention
    for file in arguments.folder.glob("*.safetensors"):
        setattr(settings, ROLES[file.stem], str(file))
    context = sd.SDContext(settings)
    for path in arguments.images:
        (image,) = context.generate(
            prompt="a lighthouse at dusk",
            width=arguments.size,
            height=arguments.size,
            seed=7,
            sample_steps=arguments.steps,
            cfg_scale=1.0,
            init_image=arguments.start and sd.SDImage.load_ppm(arguments.start),
        )
        image.save_ppm(path)


if __name__ == "__main__":
    main()
