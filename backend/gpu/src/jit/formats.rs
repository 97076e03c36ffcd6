//! The kernels' side of the format table in `gyre_ops::formats`.

use std::fmt::Write;

use gyre_ops::DType;
use gyre_ops::attention::CACHE_TYPES;
use gyre_ops::formats::{self, Block};

macro_rules! codebooks {
    ($(#[$doc:meta] $dtype:ident($id:literal, $name:literal, $layout:ident, $bytes:literal),)*) => {
        &[$((DType::$dtype, <formats::$layout as Block>::CODEBOOK),)*]
    };
}

const CODEBOOKS: &[(DType, &[u16])] = gyre_ops::block_formats!(codebooks);

/// The path and the text of each generated header.
///
/// `ids.cuh` has `FORMAT_NAME` for every type. `table.cuh` includes the file of each block format in the kernel's
/// `FORMATS`, after its `NAME_CODEBOOK` if it has one, and lists them as `GYRE_BLOCK_FORMATS`. So a new format changes
/// no kernel that does not name it.
pub(super) fn headers() -> [(&'static str, String); 2] {
    let ids: String = DType::ALL.iter().map(|dtype| format!("FORMAT_{dtype:?} = {}, ", dtype.id())).collect();
    let (mut table, mut all, mut caches) = (String::new(), String::new(), String::new());
    // The GEMMs on tensor cores read FP8 as blocks of 32.
    for (dtype, codebook) in CODEBOOKS.iter().chain(&[(DType::F8_E4M3, &[][..]), (DType::F8_E5M2, &[])]) {
        let id = dtype.id();
        let (file, bytes) = if dtype.is_block() {
            (dtype.name().to_lowercase(), dtype.block_bytes())
        } else {
            ("fp8".into(), 32)
        };
        let is_cache = dtype.is_block() && CACHE_TYPES.contains(dtype);
        let words = format!("{codebook:?}").replace('[', "{").replace(']', "}");
        let codebook =
            (!codebook.is_empty()).then(|| format!("__device__ const u16 {dtype:?}_CODEBOOK[] = {words};"));
        writeln!(
            table,
            "#if FORMATS >> {id} & 1 || {}\n{}\n#include \"formats/{file}.cuh\"\n\
             static_assert({dtype:?}::BYTES == {bytes}, \"the table gives another size\");\n#endif\n\
             #if FORMATS >> {id} & 1\n#define GYRE_IF_{dtype:?}(CASE) CASE({dtype:?})\n#else\n#define GYRE_IF_{dtype:?}(CASE)\n#endif",
            u8::from(is_cache),
            codebook.unwrap_or_default(),
        )
        .expect("a string takes any write");
        all += &format!(" GYRE_IF_{dtype:?}(CASE)");
        caches.extend(is_cache.then(|| format!(" CASE({dtype:?})")));
    }
    let lists = format!("#define GYRE_BLOCK_FORMATS(CASE){all}\n#define GYRE_CACHE_FORMATS(CASE){caches}\n");
    [
        ("formats/ids.cuh", format!("#pragma once\nenum {{ {ids}}};\n")),
        ("formats/table.cuh", format!("#pragma once\n{table}{lists}")),
    ]
}
