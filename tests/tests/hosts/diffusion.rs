//! stable-diffusion.cpp: whole images through a packaged build, and its graphs in the stand-in for each generation.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use gyre::Device;
use gyre_gpu::GpuOptions;
use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};
use tempfile::TempDir;

use crate::models::{Subject, on_the_host};
use crate::sd::{Generation, STEPS, assert_nothing_is_left_to_the_host, assert_one_warning, card};
use crate::support::{run, with_plugin};

/// Two backends that round differently stay above this many decibels. One wrong op falls far below.
const LEAST_PSNR: f64 = 45.0;
/// What rounding activations to eight bits may cost a few layers.
const QUANTIZED_NMSE: f64 = 5e-4;

/// The packaged host with one pipeline's models.
struct Studio {
    folder: TempDir,
    host: PathBuf,
}

impl Studio {
    /// `models` are those of `tests/hosts/diffusion_models.py`.
    fn new(models: &[&str]) -> Option<Self> {
        let (python, host) = (tools::find("python")?, tools::find("stable-diffusion")?);
        let folder = tempfile::tempdir().unwrap();
        let script = repository().join("tests/hosts/diffusion_models.py");
        run(Command::new(python.join("bin/python")).arg(script).arg(folder.path()).args(models));
        Some(Self { folder, host })
    }

    fn draw(&self, arguments: &str) -> Command {
        let mut command = with_plugin(self.host.join("bin/python"));
        command.arg(repository().join("tests/hosts/draw.py")).arg(".").args(arguments.split_whitespace());
        // The host's Vulkan backend must load, and must find no card.
        command.env("LD_LIBRARY_PATH", self.host.join("lib")).env("VK_LOADER_DRIVERS_DISABLE", "*");
        command.current_dir(&self.folder);
        command
    }

    fn image(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    /// Draws `runs` times on the device that the host picks unasked, which must run all of `ops` and every other
    /// node, and give the image of the host's CPU backend.
    fn check(&self, subject: &Subject, options: &str, runs: usize, ops: &[&str]) {
        run(on_the_host(&mut self.draw(&format!("host.ppm {options}"))));
        let names: Vec<_> = (0..runs).map(|run| format!("{run}.ppm")).collect();
        let mut command = self.draw(&format!("{} {options}", names.join(" ")));
        let printed = run(subject.runs(&mut command).env("GYRE_LOG", "debug"));
        assert_nothing_is_left_to_the_host(&printed);
        for op in ops {
            assert!(printed.stderr.contains(&format!("{} runs {op}", subject.name())), "no {op} ran");
        }

        let (expected, found) = (self.image("host.ppm"), self.image(&names[0]));
        assert!(names.iter().all(|name| self.image(name) == found), "the runs differ");
        let mut levels = expected.clone();
        levels.sort_unstable();
        levels.dedup();
        assert!(levels.len() > 128 && found.len() == expected.len(), "the image is blank or cut");
        let squares: f64 = found.iter().zip(&expected).map(|(a, b)| f64::from(a.abs_diff(*b)).powi(2)).sum();
        let psnr = 10.0 * (255.0 * 255.0 * found.len() as f64 / squares).log10();
        println!("{} with {options}: {psnr:.1} dB", subject.name());
        assert!(psnr >= LEAST_PSNR, "the image is {psnr:.1} dB from the host's");
    }
}

const Z_IMAGE: &[&str] = &["z_image", "qwen3", "vae"];

#[test]
fn z_image_draws_and_redraws_the_hosts_image_on_the_cpu() {
    let Some(studio) = Studio::new(Z_IMAGE) else { return };
    studio.check(&Subject::Cpu, "--size 48 --flash-attention", 2, &["timesteps", "attention", "upscale"]);
    fs::write(studio.folder.path().join("start.ppm"), studio.image("host.ppm")).unwrap();
    studio.check(&Subject::Cpu, "--size 48 --start start.ppm", 1, &["pad", "convolution", "attention"]);
}

#[test]
fn flux_draws_the_hosts_image_on_the_cpu() {
    let Some(studio) = Studio::new(&["flux", "clip", "t5", "vae"]) else { return };
    studio.check(&Subject::Cpu, "--size 64", 2, &["timesteps", "group_norm"]);
}

#[test]
fn z_image_draws_the_hosts_image_on_a_gpu() {
    let Some(studio) = Studio::new(Z_IMAGE) else { return };
    studio.check(&card(), "--size 32 --steps 1 --flash-attention", 2, &["attention", "convolution"]);
}

/// CLIP has one size, which is too large to simulate.
#[test]
fn flux_without_clip_draws_the_hosts_image_on_a_gpu() {
    let Some(studio) = Studio::new(&["flux", "t5", "vae"]) else { return };
    studio.check(&card(), "--size 32 --steps 1", 1, &["timesteps", "group_norm"]);
}

#[test]
fn esrgan_upscales_as_the_host_does_on_the_cpu() {
    let Some(studio) = Studio::new(&["esrgan"]) else { return };
    studio.check(&Subject::Cpu, "--size 12", 2, &["convolution", "upscale"]);
}

#[test]
fn esrgan_upscales_as_the_host_does_on_a_gpu() {
    let Some(studio) = Studio::new(&["esrgan"]) else { return };
    // A card with more SMs fuses only larger convolutions.
    let subject = card();
    let options = if matches!(subject, Subject::RealGpu) { "--size 96" } else { "--size 12" };
    studio.check(&subject, options, 1, &["fused_convolution", "upscale"]);
}

/// These models are too large to simulate. They run on the CPU and on a real card, and the simulated cards only plan
/// their nodes.
fn check_large(models: &[&str], options: &str, ops: &[&str]) {
    // Each takes gigabytes of memory.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(studio) = Studio::new(models) else { return };
    studio.check(&Subject::Cpu, options, 1, ops);
    if let real @ Subject::RealGpu = card() {
        studio.check(&real, options, 1, &[]);
    }

    let profile = studio.folder.path().join("profile.json");
    run(studio
        .draw(&format!("unfused.ppm {options}"))
        .env("GYRE_FUSION", "off")
        .env("GYRE_PROFILE", &profile));
    let shapes = gyre::profile::read_shapes(&fs::read_to_string(profile).unwrap()).unwrap();
    assert!(shapes.len() > 50, "the profile has {} shapes", shapes.len());
    for target in ["sm_61", "sm_86", "gfx1030"] {
        let simulator = Simulator::new(target);
        let device = simulator.device(GpuOptions::default());
        for shape in &shapes {
            let refusal = device.plan(&shape.signature().unwrap()).err();
            assert!(refusal.is_none(), "{target} refuses {}: {refusal:?}", shape.name);
        }
    }
}

#[test]
#[ignore = "the model takes gigabytes"]
fn wan_makes_the_hosts_video() {
    check_large(
        &["wan", "umt5", "wan_vae"],
        "--size 32 --frames 9 --steps 1",
        &["convolution_3d", "upscale"],
    );
}

#[test]
#[ignore = "the model takes gigabytes"]
fn qwen_image_draws_the_hosts_image() {
    check_large(&["qwen_image", "qwen2", "wan_vae"], "--size 32 --steps 1", &["convolution_3d", "upscale"]);
}

#[test]
#[ignore = "the model takes gigabytes"]
fn sdxl_draws_the_hosts_image() {
    check_large(&["sdxl", "sdxl_vae"], "--size 64 --steps 1", &["convolution", "group_norm"]);
}

fn runs_whole_on_both_devices(on_cpu: &str, on_card: &str) {
    for generation in [Generation::Older, Generation::Newer] {
        for (subject, graph) in [(Subject::Cpu, on_cpu), (card(), on_card)] {
            generation
                .compare(&subject, graph, QUANTIZED_NMSE)
                .iter()
                .for_each(assert_nothing_is_left_to_the_host);
        }
    }
}

#[test]
fn a_convrot_block_of_z_image_agrees_with_its_float_model() {
    runs_whole_on_both_devices("z_image 1 256 37", "z_image 1 256 37");
}

#[test]
fn a_lora_branch_still_finds_the_unrotated_input_of_its_linear() {
    runs_whole_on_both_devices("lora 1 256 37", "lora 1 256 37");
}

#[test]
fn one_graph_and_one_input_may_have_several_groups() {
    runs_whole_on_both_devices("groups", "groups");
}

#[test]
fn channels_beyond_f16_stay_finite_with_and_without_the_prescale() {
    runs_whole_on_both_devices("outliers 1035 3840", "outliers 35 64");
}

#[test]
fn ops_that_gyre_lacks_use_host_fallback_with_one_warning_even_in_place() {
    // The CPU's memory is the host's, so it lets a scheduler take them, and uses host fallback for what it is given anyway.
    for (subject, refused) in [(Subject::Cpu, 3 * STEPS), (card(), 0)] {
        for generation in [Generation::Older, Generation::Newer] {
            let Some(printed) = generation.compare(&subject, "lacking", 1e-12) else { return };
            assert_eq!(printed.stdout.matches("refused").count(), refused);
            assert_one_warning(&printed, "LEAKY_RELU");
        }
    }
}
