//! Where the report goes. It is meant to be published, so no line keeps the user's home or name.

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::*;

pub struct Text {
    /// None for standard output.
    file: Option<(File, PathBuf)>,
    home: String,
    names: Vec<String>,
}

impl Text {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let file = File::create(path).with_context(|| format!("cannot write {}", path.display()));
            file.map(|file| (file, path.to_owned()))
        };
        let home = env::home_dir().unwrap_or_default();
        let names = ["USER", "LOGNAME", "SUDO_USER"].into_iter().filter_map(env::var_os);
        let names = names.chain(home.file_name().map(Into::into)).filter(|name| !name.is_empty());
        Ok(Self {
            file: path.map(create).transpose()?,
            home: home.to_string_lossy().trim_end_matches('/').into(),
            names: names.map(|name| name.to_string_lossy().into()).collect(),
        })
    }

    pub fn line(&mut self, line: &str) -> Result<()> {
        let line = gyre::visible(&anonymous(line, &self.home, &self.names));
        match &mut self.file {
            Some((file, path)) => {
                writeln!(file, "{line}").with_context(|| format!("cannot write {}", path.display()))?
            }
            None => output::verbatim(&line),
        }
        Ok(())
    }

    pub fn paragraph(&mut self, text: &str) -> Result<()> {
        self.line("").and_then(|()| self.line(text))
    }

    pub fn heading(&mut self, title: &str) -> Result<()> {
        self.paragraph(&format!("## {title}"))
    }

    /// Lines of a code block, which must follow an empty one.
    pub fn quoted(&mut self, text: &str) -> Result<()> {
        text.split('\n').try_for_each(|line| self.line(format!("    {line}").trim_end()))
    }
}

/// A name may also be a word such as `amd`, so it is replaced only within paths.
fn anonymous(line: &str, home: &str, names: &[String]) -> String {
    let line = if home.is_empty() { line.into() } else { replace_whole(line, home, "~") };
    let without_names = |word: &str| {
        let names = names.iter().filter(|_| word.contains('/'));
        names.fold(word.to_owned(), |word, name| replace_whole(&word, name, "USER"))
    };
    line.split(' ').map(without_names).collect::<Vec<_>>().join(" ")
}

/// Replaces `part` wherever no letter or digit adjoins it.
fn replace_whole(text: &str, part: &str, replacement: &str) -> String {
    let (mut result, mut end) = (String::new(), 0);
    for (at, _) in text.match_indices(part) {
        let (before, after) = (&text[..at], &text[at + part.len()..]);
        if !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric) {
            result.extend([&text[end..at], replacement]);
            end = at + part.len();
        }
    }
    result + &text[end..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_lose_the_home_and_the_name() {
        let line = "amd: hiprtc (/home/amd/rocm/libamdhip64.so), /scratch/amd/a, /tmp/amd-build, /home/amd2";
        let expected = "amd: hiprtc (~/rocm/libamdhip64.so), /scratch/USER/a, /tmp/USER-build, /home/amd2";
        assert_eq!(anonymous(line, "/home/amd", &["amd".into()]), expected);
        assert_eq!(anonymous(line, "", &[]), line);
    }
}
