//! What the real compilers make of our kernels.

use std::collections::BTreeMap;

use gyre::DType;
use gyre_gpu::arch::{Target, Vendor};
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::ops::catalog;

use crate::toolchain::Toolchain;
use crate::toolchain::kernel_code::{Function, TARGETS};

/// The instructions that a kernel exists to use. Each is a list of spellings, of which one must appear.
pub fn intended(kernel: &Kernel, target: &Target) -> Vec<&'static [&'static str]> {
    let dot4: &[&str] = match target.gfx_version() {
        None => &["IDP.4A"],
        Some((..=10, ..)) => &["v_dot4_i32_i8", "v_dot4c_i32_i8"],
        Some(_) => &["v_dot4_i32_iu8"],
    };
    let (int8_matrix, f16_matrix): (&[&str], &[&str]) = (
        &["v_wmma_i32_16x16x16_iu8", "v_mfma_i32_16x16x"],
        &["v_wmma_f32_16x16x16_f16", "v_mfma_f32_16x16x16"],
    );
    let is_amd = target.vendor() == Vendor::Amd;
    let mut instructions: Vec<&[&str]> = match kernel.file {
        "int8_mma" | "gemm_int8" if is_amd && target.caps().mma.is_some() => vec![int8_matrix],
        "gemm_mma" if is_amd => vec![f16_matrix, &["v_pk_fma_f16"]],
        "int8_dp4a" | "int8_gemv" | "int8_gemv_fused" | "gemm_dp4a" | "gemv_dp4a" => vec![dot4],
        "gemv_float" | "gemm_float" => vec![&["FFMA", "v_fma", "v_pk_fma", "v_dual_fma"]],
        "gemv_fused_dp4a" if kernel.formats.is_empty() => vec![&["FFMA", "v_fma", "v_pk_fma", "v_dual_fma"]],
        "gemv_fused_dp4a" => vec![dot4],
        "gemv_mma" if kernel.defines.contains(&("FLOAT16_WEIGHTS", 1)) => {
            vec![&["HMMA.16816"], &["UBLKCP", "LDGSTS"]]
        }
        "gemv_mma" | "int8_gemv_mma" if target.compiled_level() < 80 => vec![&["IMMA.8816"]],
        "gemv_mma" | "int8_gemv_mma" => vec![&["IMMA.16832"], &["UBLKCP", "LDGSTS"]],
        // `mma.sync` and `ldmatrix`, and from Ampere on `cp.async` where the rows are aligned for it.
        "int8_mma" if target.compiled_level() < 80 => vec![&["IMMA.8816"], &["LDSM"]],
        "int8_mma" if kernel.defines.contains(&("ALIGNED", 0)) => vec![&["IMMA.16832"], &["LDSM"]],
        "int8_mma" => vec![&["IMMA.16832"], &["LDSM"], &["LDGSTS"]],
        "attention_f32" | "attention_merge" | "gemm_skinny" => vec![&["FFMA", "v_fma", "v_pk_fma"]],
        "attention_mma" if is_amd && target.caps().mma.is_some() => vec![f16_matrix],
        "attention_mma" if is_amd => vec![&["v_dot2_f32_f16", "v_dot2c_f32_f16"], &["v_mov_b32_dpp"]],
        "attention_mma" if target.compiled_level() < 80 => vec![&["HMMA.1688.F32"], &["LDSM.16.MT88"]],
        "attention_mma" => vec![&["HMMA.16816.F32"], &["LDSM.16.MT88"], &["LDGSTS"]],
        // The quantized rows of wide heads are staged by `cp.async`.
        "attention_wgmma"
            if kernel.defines.contains(&("KEY_HEAD", 576))
                && !kernel.defines.contains(&("STAGED_TILES", 0)) =>
        {
            vec![&["HGMMA"], &["LDGSTS"]]
        }
        "attention_wgmma" => vec![&["HGMMA"], &["UTMALDG.4D"]],
        "attention_int8_mma" => vec![&["S8.S8"], &["U8.U8"], &["LDSM"]],
        "attention_int8_wgmma" => vec![&["IGMMA.64x128x32.S8.S8"], &["IGMMA.64x128x32.U8.U8"], &["F2IP.U8"]],
        "attention_decode" => vec![&["HMMA.16816.F32"], &["STAS"]],
        "attention_mask_map" => vec![&["LDG.E.128", "global_load_b128", "global_load_dwordx4"]],
        "gemm_int8" if kernel.defines.contains(&("USES_MMA", 0)) => vec![dot4],
        "gemm_int8" if target.compiled_level() < 80 => vec![&["IMMA.8816"], &["LDSM"]],
        "gemm_int8" => vec![&["IMMA.16832", "IMMA.16816"], &["LDSM"], &["LDGSTS"]],
        "gemm_mma" => vec![&["HMMA"], &["LDSM"], &["HFMA2"]],
        "gemm_wgmma" => vec![&["HGMMA"], &["UTMALDG"], &["UBLKCP"], &["HFMA2"]],
        // `wgmma` and TMA.
        "int8_wgmma" => vec![&["IGMMA"], &["UTMALDG"]],
        "conv_wgmma" => vec![&["HGMMA"], &["UBLKCP"]],
        "conv_mma" if target.gfx_version().is_some() => vec![&["16x16x16_f16", "16x16x16f16"]],
        "conv_mma" if target.compiled_level() < 80 => vec![&["HMMA.1688.F32"], &["LDSM"]],
        "conv_mma" => vec![&["HMMA.16816.F32"], &["LDSM"], &["LDGSTS"]],
        "chunk_solve_mma" if kernel.defines.contains(&("CHANNEL_DECAY", 1)) => {
            vec![&["FFMA", "v_fma", "v_pk_fma", "v_dual_fma"]]
        }
        "chunk_solve_mma" | "chunk_scan_mma" if target.gfx_version().is_some() => {
            vec![&["16x16x16_bf16", "16x16x16bf16"]]
        }
        "chunk_solve_mma" => vec![&["HMMA.16816.F32.BF16"], &["LDSM"]],
        "chunk_scan_mma" => vec![&["HMMA.16816.F32.BF16"], &["LDSM.16.MT88"], &["LDGSTS"]],
        "lightning_mma" if target.compiled_level() < 80 => vec![&["HMMA.1688.F32"]],
        "lightning_mma" => vec![&["HMMA.16816.F32"]],
        "conv_f32" => vec![&["FFMA", "v_fma", "v_pk_fma", "v_dual_fma"]],
        "multiply_registers" => {
            let int8 = &["IMMA", "v_wmma_i32", "v_mfma_i32"];
            vec![[dot4, int8, &["HMMA", "v_wmma_f32", "v_mfma_f32"]][kernel.defines[0].1 as usize]]
        }
        "dp4a_prologue" => vec![],
        file if file.contains("mma") || file.contains("dp4a") => {
            panic!("say which instructions {file}.cu must use")
        }
        _ => vec![],
    };
    if target.compiled_level() >= 90 {
        // `griddepcontrol.wait`, without which a kernel races with the one launched ahead of it.
        instructions.push(&["ACQBULK"]);
    }
    instructions
}

pub fn uses(function: &Function, spellings: &[&str]) -> bool {
    function.lines.iter().any(|line| spellings.iter().any(|spelling| line.contains(spelling)))
}

impl Toolchain {
    /// Compiles `body` as a kernel with our primitives and `float* x` in scope.
    pub fn compile_body(&self, body: &str) -> Result<Function, String> {
        let text =
            format!("#include \"arch/primitives.cuh\"\nGYRE_KERNEL(64, 1) gyre_probe(float* x) {{ {body} }}");
        let sources = Sources::new(Sources::embedded().files().chain([("probe.cu", text.as_str())]));
        Ok(self.compile(&sources, &[Kernel::new("probe", Vec::new())])?.remove(0))
    }
}

/// The best-tuned target of each vendor.
const MAIN_TARGETS: [&str; 2] = ["sm_90a", "gfx1030"];

/// Odd, so that it does not keep to one side of the catalog's two-way choices.
const CONFIGURATION_STEP: usize = 7;

/// Of the formats that have kernels of their own, the most common and one with a codebook.
fn has_sampled_formats(kernel: &Kernel) -> bool {
    !matches!(kernel.formats, [only] if ![DType::Q4_K, DType::IQ2_XS].contains(only))
}

/// Of the attention kernels on tensor cores, those for the most common head and for MLA.
fn has_sampled_heads(kernel: &Kernel) -> bool {
    let mut defines = kernel.defines.iter();
    kernel.defines.contains(&("SHARES_KV", 1))
        || defines.all(|&(name, size)| name != "KEY_HEAD" || size == 128)
}

/// One target of each other generation of NVIDIA's tensor cores, and one with each kind of AMD's matrix cores.
const GENERATION_TARGETS: [&str; 5] = ["sm_75", "sm_86", "sm_120", "gfx942", "gfx1201"];

/// Oldest first.
fn targets_of(vendor: Vendor) -> impl Iterator<Item = Target> {
    TARGETS.into_iter().map(|name| name.parse::<Target>().unwrap()).filter(move |it| it.vendor() == vendor)
}

/// Some configurations of every file, for a few formats and heads. The last is always among them.
fn of_every_file(all: &[Kernel]) -> Vec<&Kernel> {
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for kernel in all.iter().filter(|kernel| has_sampled_formats(kernel) && has_sampled_heads(kernel)) {
        by_file.entry(kernel.file).or_default().push(kernel);
    }
    by_file.into_values().flat_map(|kernels| kernels.into_iter().rev().step_by(CONFIGURATION_STEP)).collect()
}

/// A kernel takes about a second, so only two targets get every file. Every target gets its first INT8 GEMM of each kind
/// and one W4A8 configuration of each file. The last configuration of any file goes to the oldest NVIDIA target that has
/// the file, and to each generation if it uses tensor cores.
fn sample(target: &Target) -> Vec<Kernel> {
    let (all, name) = (catalog(target), target.to_string());
    let older: Vec<_> =
        targets_of(target.vendor()).take_while(|it| it != target).flat_map(|it| catalog(&it)).collect();
    let broad = if MAIN_TARGETS.contains(&name.as_str()) { of_every_file(&all) } else { Vec::new() };
    let is_w4a8 = |kernel: &Kernel| {
        kernel.file.ends_with("_dp4a") && kernel.file != "gemv_fused_dp4a" && kernel.formats.is_empty()
    };
    let is_checked = |kernel: &&Kernel| {
        let of_its_file = all.iter().filter(|other| other.file == kernel.file);
        let is_new = target.vendor() == Vendor::Nvidia && older.iter().all(|other| other.file != kernel.file);
        let uses_tensor_cores =
            intended(kernel, target).concat().iter().any(|it| it.contains("MMA") || it.contains("v_mfma"));
        broad.contains(kernel)
            || ["int8_dp4a", "int8_mma"].contains(&kernel.file) && of_its_file.clone().next() == Some(kernel)
            || of_its_file.clone().rfind(|other| is_w4a8(other)) == Some(kernel)
            || of_its_file.clone().next_back() == Some(kernel)
                && (is_new || uses_tensor_cores && GENERATION_TARGETS.contains(&name.as_str()))
    };
    all.iter().filter(is_checked).cloned().collect()
}

fn check_catalogs(vendor: Vendor, kernels_to_check: fn(&Target) -> Vec<Kernel>) {
    let mut faults = Vec::new();
    for target in targets_of(vendor) {
        let Some(toolchain) = Toolchain::find(&target.to_string()) else { return };
        let target = &toolchain.target;
        let kernels = kernels_to_check(target);
        assert!(!kernels.is_empty(), "{target} has no kernels");
        let functions =
            toolchain.compile(Sources::embedded(), &kernels).unwrap_or_else(|log| panic!("{log}"));
        let gtx = target.without_tensor_cores();
        let for_small_turing = if gtx.lacks_tensor_cores() { catalog(&gtx) } else { Vec::new() };
        for (kernel, function) in kernels.iter().zip(functions) {
            let mut fault = |what: String| faults.push(format!("{} on {target} {what}", kernel.name()));
            for missing in
                intended(kernel, target).into_iter().filter(|spellings| !uses(&function, spellings))
            {
                fault(format!("has no {}", missing.join(" or ")));
            }
            if for_small_turing.contains(kernel) && uses(&function, &["HMMA", "IMMA"]) {
                fault("needs tensor cores, and cards with none are given it".into());
            }
            // The compiler may make each wgmma end a group, and wait for it. It only mentions that in its log.
            let mut wgmmas = function.lines.iter().filter(|line| line.contains("GMMA.")).peekable();
            if wgmmas.peek().is_some() && wgmmas.all(|line| line.contains("gsb0")) {
                fault("has serialized wgmmas".into());
            }
            // As RTX 50 does for a bulk copy that might reach another CTA.
            if uses(&function, &["CALL.ABS"]) {
                fault("calls into the driver".into());
            }
            if let bytes @ 1.. = toolchain.stack_bytes(&function) {
                fault(format!("spills {bytes} bytes"));
            }
            if function
                .resources
                .get("wavefront_size")
                .is_some_and(|&lanes| lanes != u64::from(target.caps().wave_size))
            {
                fault("has another wave size than GYRE_WAVE".into());
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

// `cargo xtask test` picks these two by name, to run them beside the other tests.
#[test]
fn nvidia_kernels_use_their_instructions_and_do_not_spill() {
    check_catalogs(Vendor::Nvidia, sample);
}

#[test]
fn amd_kernels_use_their_instructions_and_do_not_spill() {
    check_catalogs(Vendor::Amd, sample);
}

#[test]
#[ignore = "takes many minutes"]
fn every_kernel_is_sound_on_every_nvidia_target() {
    check_catalogs(Vendor::Nvidia, catalog);
}

#[test]
#[ignore = "takes many minutes"]
fn every_kernel_is_sound_on_every_amd_target() {
    check_catalogs(Vendor::Amd, catalog);
}

#[test]
fn a_planted_spill_is_seen() {
    for toolchain in ["sm_80", "gfx1030"].into_iter().filter_map(Toolchain::find) {
        let stack = |body| toolchain.stack_bytes(&toolchain.compile_body(body).unwrap());
        assert_eq!(stack("x[0] = x[1];"), 0);
        assert!(stack("volatile float held[512]; held[int(x[0])] = x[1]; x[2] = held[int(x[3])];") >= 2048);
    }
}

#[test]
fn arithmetic_is_neither_fused_nor_flushed_nor_approximate() {
    const FUSED: &[&str] = &["FFMA", "v_fma", "v_mad_f32", "v_mac_f32"];
    for toolchain in ["sm_80", "gfx906", "gfx1030"].into_iter().filter_map(Toolchain::find) {
        let compile = |body| toolchain.compile_body(body).unwrap();
        assert!(uses(&compile("x[0] = fmaf(x[1], x[2], x[3]);"), FUSED));
        let apart = compile("x[0] = x[1] * x[2] + x[3];");
        assert!(!uses(&apart, FUSED) && !uses(&apart, &[".FTZ"]), "{apart:?}");
        // An AMD kernel that flushes has to switch subnormals on around each division.
        let division = compile("x[0] = x[1] / x[2];");
        assert!(uses(&division, &["FCHK", "v_div_fixup_f32"]), "{division:?}");
        assert!(!uses(&division, &["s_denorm_mode", "s_setreg"]), "{division:?}");
    }
}

#[test]
fn a_compile_error_names_the_kernel_the_target_and_the_cause() {
    for toolchain in ["sm_80", "gfx1030"].into_iter().filter_map(Toolchain::find) {
        let message = toolchain.compile_body("x[0] = no_such_name;").unwrap_err();
        assert!(
            message.starts_with(&format!("kernel probe does not compile for {}", toolchain.target)),
            "{message}"
        );
        assert!(message.contains("no_such_name"), "{message}");
    }
}

/// The simulator cannot run the instruction behind AMD's `__byte_perm`, but the compiler folds it.
#[test]
fn amd_permutes_bytes_as_cuda_defines_it() {
    for toolchain in ["gfx906", "gfx1100"].into_iter().filter_map(Toolchain::find) {
        let body = "x[0] = __uint_as_float(__byte_perm(0x33221100, 0x77665544, 0x3715));
                    x[9] = __uint_as_float(__byte_perm(0x33221100, 0x77665544, 0x6240));
                    x[5] = __uint_as_float(amdgcn::select_bytes(0x33221100, 0x77665544, 0x01060304));";
        let function = toolchain.compile_body(body).unwrap();
        let expected = ["0x33771155", "0x66224400", "0x11663344"];
        assert!(expected.iter().all(|word| uses(&function, &[word])), "{function:?}");
    }
}

/// The simulator cannot run these either, but the disassembler says which lane each reads.
#[test]
fn amd_shuffles_by_a_constant_mask_read_the_right_lane() {
    const QUADS: [&str; 3] = ["quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]", "quad_perm:[3,2,1,0]"];
    let body: String = [1, 2, 3, 4, 8, 16]
        .map(|mask| format!("x[threadIdx.x] = amdgcn::shuffle_xor(x[threadIdx.x], {mask});"))
        .concat();
    for (target, others) in [
        ("gfx906", ["swizzle(SWAP,4)", "row_ror:8", "swizzle(SWAP,16)"]),
        ("gfx1030", ["row_xmask:4", "row_ror:8", "v_permlanex16_b32"]),
    ] {
        let Some(toolchain) = Toolchain::find(target) else { return };
        let function = toolchain.compile_body(&body).unwrap();
        let mut lines = function.lines.iter();
        assert!(QUADS.iter().chain(&others).all(|it| lines.any(|line| line.contains(it))), "{function:?}");
    }
}

#[test]
fn cards_with_no_dot_instruction_get_scalar_code() {
    for toolchain in ["gfx900", "gfx1010"].into_iter().filter_map(Toolchain::find) {
        let function = toolchain.compile_body("x[0] = dot4(u32(x[1]), u32(x[2]), 0);").unwrap();
        assert!(uses(&function, &["v_mul_", "v_mad_"]) && !uses(&function, &["v_dot"]), "{function:?}");
    }
}
