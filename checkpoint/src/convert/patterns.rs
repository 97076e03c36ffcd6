//! The patterns by which a user chooses layers.

use glob::Pattern;

use crate::Error;

/// A user's patterns, each of which may match anywhere in a tensor's name.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    /// A pattern that matches none of `names` is taken for a mistake.
    pub fn new(texts: &[String], names: &[&str]) -> Result<Self, Error> {
        let compile = |text: &String| {
            let pieces: Vec<_> = text.split('*').filter(|piece| !piece.is_empty()).collect();
            let pattern = Pattern::new(&["", &pieces.join("*"), ""].join("*").replace("**", "*"))
                .map_err(|error| Error::Options(format!("the pattern `{text}` is wrong: {}", error.msg)))?;
            if text.is_empty() || !names.iter().any(|name| pattern.matches(name)) {
                let help = "a pattern is part of a name, with *, ? and [0-9] as wildcards";
                return Err(Error::Options(format!("`{text}` matches no weight; {help}")));
            }
            Ok(pattern)
        };
        texts.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn match_name(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}
