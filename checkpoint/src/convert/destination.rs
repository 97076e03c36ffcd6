//! Whether a path may take a conversion's output.

use std::io;
use std::path::{self, Path};

use crate::{Checkpoint, Error, os};

/// The extensions of other checkpoint formats. ComfyUI chooses its reader by a file's extension.
const OTHER_FORMATS: [&str; 4] = ["gguf", "ckpt", "pt", "pth"];

/// The file gets its name last, so what is wrong with the name must show before the work is done.
pub fn check(path: &Path, replace: bool, input: &Checkpoint) -> Result<(), Error> {
    let has_extension = |other: &&str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(other));
    if let Some(other) = OTHER_FORMATS.into_iter().find(has_extension) {
        let problem = format!("the output is a safetensors file, and hosts would misread it as .{other}");
        return Err(Error::file(path, problem));
    }
    match path.symlink_metadata() {
        Ok(_) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(Error::io(path)(error)),
        Err(_) if path.to_string_lossy().ends_with(path::is_separator) => {
            return Err(Error::file(path, "it names a folder; name the file to write"));
        }
        Err(_) if !os::folder_of(path).is_dir() => {
            return Err(Error::file(path, "its folder does not exist"));
        }
        Err(_) => return Ok(()),
    }
    if input.files().iter().chain(&input.indexes).any(|input| os::is_same_file(input, path)) {
        Err(Error::file(path, "it is the input; write to another file"))
    } else if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        Err(Error::file(path, "it is not a regular file; name the file to write"))
    } else if replace {
        Ok(())
    } else {
        Err(Error::file(path, "it exists; `--force` replaces it"))
    }
}
