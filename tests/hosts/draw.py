"""Draws or upscales an image with the stable-diffusion.cpp in cyllama, from the models that diffusion_models.py wrote."""

import argparse
import functools
import random
import sys
from pathlib import Path

from cyllama import sd  # type: ignore[import-not-found]

# The host's setting for each file that the folder may hold.
ROLES = {
    "z_image": "diffusion_model_path",
    "flux": "diffusion_model_path",
    "wan": "diffusion_model_path",
    "qwen_image": "diffusion_model_path",
    "sdxl": "model_path",
    "qwen2": "llm_path",
    "qwen3": "llm_path",
    "clip": "clip_l_path",
    "t5": "t5xxl_path",
    "umt5": "t5xxl_path",
    "vae": "vae_path",
    "wan_vae": "vae_path",
    "sdxl_vae": "vae_path",
}


def upscale(model: Path, size: int, paths: list[str]) -> None:
    noise = random.Random(7).randbytes(3 * size * size)
    start = model.with_name("noise.ppm")
    start.write_bytes(f"P6\n{size} {size}\n255\n".encode() + noise)
    upscaler = sd.Upscaler(str(model), n_threads=1, tile_size=size)
    for path in paths:
        upscaler.upscale(sd.SDImage.load_ppm(str(start))).save_ppm(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", nargs="+", help="PPM files, each drawn anew in the same way")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--frames", type=int, help="makes a video, whose frames follow each other in a file")
    parser.add_argument("--flash-attention", action="store_true")
    parser.add_argument("--start", help="a PPM file to redraw, which runs the VAE's encoder")
    arguments = parser.parse_args()

    sd.set_log_callback(lambda _level, text: print(text.rstrip(), file=sys.stderr))
    if (upscaler := arguments.folder / "esrgan.safetensors").exists():
        upscale(upscaler, arguments.size, arguments.images)
        return
    settings = sd.SDContextParams()
    # The host's threads spin while they wait, which starves tests that run beside them.
    settings.n_threads = 1
    settings.diffusion_flash_attn = arguments.flash_attention
    for file in arguments.folder.glob("*.safetensors"):
        setattr(settings, ROLES[file.stem], str(file))
    context = sd.SDContext(settings)
    video = functools.partial(context.generate_video, video_frames=arguments.frames)
    for path in arguments.images:
        frames = (video if arguments.frames else context.generate)(
            prompt="a lighthouse at dusk",
            width=arguments.size,
            height=arguments.size,
            seed=7,
            sample_steps=arguments.steps,
            cfg_scale=1.0,
            init_image=arguments.start and sd.SDImage.load_ppm(arguments.start),
        )
        saved = b""
        for frame in frames:
            frame.save_ppm(path)
            saved += Path(path).read_bytes()
        Path(path).write_bytes(saved)


if __name__ == "__main__":
    main()
