//! Whether AMD's libraries will find their Tensile kernels for a card.
//!
//! rocBLAS aborts the process at its first GEMM if it does not, so these follow each library's own search, and a
//! layout that they do not recognise counts as no kernels.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::*;

/// For the rocBLAS at `library`, whose `version` is such as `5.1.0`. It reads no compressed index.
pub(super) fn check_rocblas(library: &Path, version: &str, target: &Target) -> Result<(), String> {
    // Debian and Ubuntu patch it to look under its own version.
    let versioned = format!("rocblas/{version}/library");
    let common = ["../../Tensile/library", "library", "../rocblas/library"];
    let searches = [
        [&common[..], &[&versioned, "rocblas/library"]].concat(),
        [&common[..], &["../Tensile/library", &versioned, "rocblas/library"]].concat(),
    ];
    let folders = match env::var_os("ROCBLAS_TENSILE_LIBPATH") {
        Some(folder) => vec![folder.into()],
        None => search_results(library, &searches),
    };
    folders.into_iter().try_for_each(|folder| {
        // It uses the target's subfolder if there is one, whatever that holds.
        let own = folder.join(target.to_string());
        check_index(if own.exists() { &own } else { &folder }, target, &["dat"])
    })
}

/// For the hipBLASLt at `library`.
pub(super) fn check_hipblaslt(library: &Path, target: &Target) -> Result<(), String> {
    let check = |folder: &Path| check_index(folder, target, &["dat", "dat.zlib"]);
    // It takes this folder as it is.
    if let Some(folder) = env::var_os("HIPBLASLT_TENSILE_LIBPATH") {
        return check(folder.as_ref());
    }
    let searches = [
        vec!["../Tensile/library", "hipblaslt/library"],
        vec!["hipblaslt/library", "../Tensile/library", "library"],
    ];
    search_results(library, &searches)
        .iter()
        .try_for_each(|folder| check(&folder.join(target.to_string())).or_else(|_| check(folder)))
}

/// The folder at which each release's search ends: its first that exists beside `library`, or else its last.
/// Releases cannot all be told apart, so each of these must have the kernels.
fn search_results(library: &Path, searches: &[Vec<&str>]) -> Vec<PathBuf> {
    let end_of = |search: &Vec<&str>| {
        let mut folders = search.iter().map(|folder| library.with_file_name(folder));
        folders.clone().find(|folder| folder.exists()).or_else(|| folders.next_back())
    };
    searches.iter().filter_map(end_of).collect()
}

fn check_index(folder: &Path, target: &Target, extensions: &[&str]) -> Result<(), String> {
    let name = target.to_string();
    let has = |index: &str| {
        extensions.iter().any(|end| File::open(folder.join(format!("TensileLibrary{index}.{end}"))).is_ok())
    };
    // The one index of an older build serves all of its targets, which the code objects beside it name.
    let has_code = || {
        os::children(folder, "")
            .iter()
            .filter_map(|file| file.file_name()?.to_str())
            .any(|file| file.split(|letter: char| !letter.is_ascii_alphanumeric()).any(|word| word == name))
    };
    if has(&format!("_lazy_{name}")) || has(&format!("_{name}")) || (has("") && has_code()) {
        Ok(())
    } else {
        Err(format!("it has no kernels for {name} in {}", folder.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Whether `check` passes for a library with `files` in its folder `stem/library`.
    fn finds(stem: &str, files: &[&str], check: impl Fn(&Path) -> Result<(), String>) -> bool {
        let root = tempfile::tempdir().unwrap();
        let lib = root.path().join("rocm/lib");
        for file in files {
            let path = lib.join(stem).join("library").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        check(&lib.join("lib.so")).is_ok()
    }

    #[test]
    fn rocblas_needs_kernels_for_the_very_card() {
        for (files, card, found) in [
            (&["TensileLibrary_lazy_gfx1030.dat"][..], "gfx1030", true),
            (&["TensileLibrary_lazy_gfx1030.dat"], "gfx1031", false),
            (&["TensileLibrary_gfx1031.dat"], "gfx1031", true),
            (&["gfx1030/TensileLibrary_lazy_gfx1030.dat"], "gfx1030", true),
            (&["TensileLibrary_lazy_gfx1030.dat", "gfx1030/other"], "gfx1030", false),
            (&["TensileLibrary.dat", "Kernels.so-000-gfx1030.hsaco"], "gfx1030", true),
            (&["TensileLibrary.dat", "Kernels.so-000-gfx1030.hsaco"], "gfx1032", false),
            (&["Kernels.so-000-gfx1030.hsaco"], "gfx1030", false),
            (&["TensileLibrary_lazy_gfx1030.dat", "../../library/other"], "gfx1030", false),
            (&["TensileLibrary_lazy_gfx1030.dat", "../../../Tensile/library/other"], "gfx1030", false),
            (&["TensileLibrary_lazy_gfx1030.dat.zlib"], "gfx1030", false),
            (&["../5.1.0/library/TensileLibrary_lazy_gfx1030.dat"], "gfx1030", true),
            (&["../4.4.0/library/TensileLibrary_lazy_gfx1030.dat"], "gfx1030", false),
            (&[], "gfx1030", false),
        ] {
            let check = |library: &Path| check_rocblas(library, "5.1.0", &card.parse().unwrap());
            assert_eq!(finds("rocblas", files, check), found, "{card} among {files:?}");
        }
    }

    #[test]
    fn hipblaslt_reads_compressed_indices_and_passes_over_a_folder_with_none() {
        for (files, found) in [
            (&["TensileLibrary_lazy_gfx1100.dat"][..], true),
            (&["TensileLibrary_lazy_gfx1100.dat.zlib"], true),
            (&["gfx1100/TensileLibrary_lazy_gfx1100.dat.zlib"], true),
            (&["TensileLibrary_lazy_gfx1100.dat", "gfx1100/hipblasltTransform_gfx1100.hsaco"], true),
            (&["gfx1101/TensileLibrary_lazy_gfx1101.dat.zlib"], false),
            (&[], false),
        ] {
            let check = |library: &Path| check_hipblaslt(library, &"gfx1100".parse().unwrap());
            assert_eq!(finds("hipblaslt", files, check), found, "{files:?}");
        }
    }
}
