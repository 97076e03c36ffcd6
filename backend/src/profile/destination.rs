//! The two files of a profile: whether they can be written, and replacing each only by a whole one.

use std::fs::{self, File};

use tempfile::NamedTempFile;

use super::*;

/// Where the table goes, beside the trace `file`.
pub fn table_of(file: &Path) -> PathBuf {
    file.with_added_extension("txt")
}

/// Fails if a profile could not be written to `file` now. It changes no file.
pub fn check(file: &Path) -> io::Result<()> {
    [file, &table_of(file)]
        .into_iter()
        .try_for_each(|path| temporary_for(path).map(drop).map_err(naming(path)))
}

/// Gives `path` the bytes that `fill` writes. If that fails, it keeps those that it had.
pub fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let fill = |file: &File| {
        let mut file = BufWriter::new(file);
        fill(&mut file).and_then(|()| file.flush())
    };
    let written = temporary_for(path).and_then(|temporary| match temporary {
        Some((temporary, target)) => {
            fill(temporary.as_file()).and_then(|()| Ok(temporary.into_temp_path().persist(target)?))
        }
        None => fill(&File::create(path)?),
    });
    written.map_err(naming(path))
}

/// An empty file, and the place that it can take: `path`, past any links. A pipe or a device has none.
fn temporary_for(path: &Path) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let target = match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() || metadata.is_dir() => {
            File::options().write(true).open(path)?;
            fs::canonicalize(path)?
        }
        Ok(_) => return Ok(None),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) if path.to_string_lossy().ends_with(path::is_separator) => {
            return Err(ErrorKind::IsADirectory.into());
        }
        Err(_) => path::absolute(path)?,
    };
    let folder = target.parent().unwrap_or(&target);
    // Made this way, it has the permissions of any new file, and an error does not name it.
    let temporary =
        tempfile::Builder::new().prefix(".gyre-").make_in(folder, |name| File::create_new(name))?;
    Ok(Some((temporary, target)))
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
