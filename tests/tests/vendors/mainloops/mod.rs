//! The mainloops that AMD's cards get for real layers, as the table in docs/reference/amd.md lists them.

mod bound;
mod path;

use std::{env, fs};

use gyre::DType::{self, F16, F32, I8, Q4_K, Q6_K, Q8_0, U8};
use gyre::{Attention, Convolution, Group, Int8Preference, Op, Signature, TensorDesc, W4a8, Window};
use gyre_gpu::arch::{DeviceProps, Target, route};
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::ops::dispatch::Geometry;
use gyre_gpu::ops::plan;
use gyre_tests::launches;
use gyre_tests::tools::repository;

use crate::toolchain::Toolchain;

/// With their SMs.
const CARDS: [(&str, u32); 6] =
    [("gfx1201", 32), ("gfx1100", 48), ("gfx942", 304), ("gfx90a", 104), ("gfx1030", 40), ("gfx906", 60)];
const HEADER: &str = "| Work | Target | Kernel | Multiplies | Matrix or dot | Vector | LDS | VGPRs | Waves per SIMD | Share of peak |\n\
                      |---|---|---|---|--:|--:|--:|--:|--:|--:|\n";

/// Each with its name, and the least share of the peak that its mainloop must allow.
fn layers() -> Vec<(&'static str, Signature, f64)> {
    let signature = |op: Op, inputs: &[(DType, &[usize])]| {
        let inputs: Vec<_> =
            inputs.iter().map(|&(dtype, shape)| TensorDesc::contiguous(dtype, shape).unwrap()).collect();
        let output = op.output(&inputs, None).unwrap();
        Signature::new(op, inputs, output).unwrap()
    };
    let gguf = |dtype, rows| signature(Op::MatMul, &[(dtype, &[4096, 14336]), (F32, &[4096, rows])]);
    let convrot = Op::MatMulInt8 { group: Group::new(256).ok() };
    let w4a8 = Op::W4a8(W4a8 { group: 128, zero_points: false, bias: false, experts: false });
    let convolution = Op::Convolution(Convolution { window: Window::new([3, 3, 1]), bias: false });
    let cache: (_, &[usize]) = (F16, &[128, 4096, 8]);
    vec![
        ("ConvRot", signature(convrot, &[(I8, &[3840, 10240]), (F32, &[3840, 4096]), (F32, &[10240])]), 0.7),
        ("Q4_K", gguf(Q4_K, 2048), 0.5),
        ("Q6_K", gguf(Q6_K, 2048), 0.0),
        ("Q8_0", gguf(Q8_0, 2048), 0.0),
        ("Q4_K, 32 rows", gguf(Q4_K, 32), 0.0),
        ("W4A8", signature(w4a8, &[(U8, &[2048, 14336]), (F32, &[4096, 2048]), (F16, &[32, 14336])]), 0.0),
        (
            "Attention",
            signature(Op::Attention(Attention::new(0.1)), &[(F32, &[128, 4096, 32]), cache, cache]),
            0.0,
        ),
        ("Convolution", signature(convolution, &[(F16, &[3, 3, 256, 256]), (F32, &[256, 256, 256])]), 0.0),
    ]
}

/// The last launch of a kernel that has a mainloop.
fn main_launch(target: &Target, sm_count: u32, signature: &Signature) -> Option<(Kernel, Geometry)> {
    let choice = route::choose(target, &[], Int8Preference::Auto);
    let props = DeviceProps {
        target: target.clone(),
        sm_count,
        bytes_per_microsecond: 0,
        l2_bytes: 0,
        tuned: Default::default(),
        int8_route: choice.route,
        own_route: choice.own_route,
    };
    let has_mainloop =
        |kernel: &Kernel| ["_mma", "_dp4a", "gemm_int8"].iter().any(|end| kernel.file.ends_with(end));
    launches::of(&*plan(&props, signature).unwrap(), signature).into_iter().rfind(|it| has_mainloop(&it.0))
}

/// Attention has two copies of PV, with a mask and without, and its branches do not show that only one runs.
fn products_of_a_turn(target: &Target, kernel: &Kernel) -> Option<usize> {
    let define = |name| Some(kernel.defines.iter().find(|it| it.0 == name)?.1);
    let multiply_adds =
        define("WARP_ROWS")? * define("WARP_KEYS")? * (define("KEY_HEAD")? + define("VALUE_HEAD")?);
    let caps = target.caps();
    Some((multiply_adds / if caps.mma.is_some() { 16 * 16 * 16 } else { 2 * caps.wave_size }) as usize)
}

#[test]
#[ignore = "takes minutes"]
fn amd_mainloops_allow_the_shares_of_the_peak_that_the_manual_lists() {
    let (layers, mut rows) = (layers(), Vec::new());
    for (name, sm_count) in CARDS {
        let Some(toolchain) = Toolchain::find(name) else { return };
        let target = &toolchain.target;
        let launches = layers
            .iter()
            .enumerate()
            .filter_map(|(at, it)| Some((at, main_launch(target, sm_count, &it.1)?)));
        let launches: Vec<_> = launches.collect();
        let kernels: Vec<_> = launches.iter().map(|(_, (kernel, _))| kernel.clone()).collect();
        for ((at, (kernel, geometry)), function) in
            launches.into_iter().zip(toolchain.compile(Sources::embedded(), &kernels).unwrap())
        {
            let ((work, _, least), opcodes) =
                (&layers[at], path::mainloop(&function.lines, products_of_a_turn(target, &kernel)));
            let bound::Counts { products, vector, lds, share } = bound::count(target, &opcodes);
            let is_integer = opcodes.iter().any(|it| path::multiplies(it) && it.contains("_i32_"));
            let row = format!(
                "| {work} | {name} | `{}` | {} | {products} | {vector} | {lds} | {} | {} | {:.0}% |\n",
                kernel.file,
                if is_integer { "INT8" } else { "F16" },
                function.resources["vgpr_count"],
                bound::occupancy(target, &function, geometry),
                (100.0 * share).floor(),
            );
            assert!(share >= *least, "{row}");
            assert!(
                !opcodes.iter().any(|it| it.starts_with("flat_")),
                "flat accesses delay those of LDS: {row}"
            );
            rows.push((at, row));
        }
    }
    rows.sort_by_key(|(at, _)| *at);
    let table = HEADER.to_owned() + &rows.into_iter().map(|(_, row)| row).collect::<String>();
    let file = repository().join("docs/reference/amd.md");
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        let page = fs::read_to_string(&file).unwrap();
        let (before, rest) = page.split_once(HEADER).unwrap();
        let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
        fs::write(&file, format!("{before}{table}{after}")).unwrap();
    }
    assert!(
        fs::read_to_string(&file).unwrap().contains(&table),
        "rerun with GYRE_TEST_REWRITE=1 for:\n{table}"
    );
}
