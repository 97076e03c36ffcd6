//! The log-probabilities that llama-perplexity saves, and how two sets of them differ.
//!
//! The tool can compare them too, but some builds exit before they have printed the result.

use std::io::{BufReader, Read};

use anyhow::{Context, Result, ensure};

/// Far above any model's, and small enough to allocate.
const LARGEST_VOCABULARY: usize = 1 << 24;

#[derive(Default)]
pub struct Difference {
    pub tokens: usize,
    pub mean_kl: f64,
    pub largest_kl: f64,
    /// For how many of the tokens both sides rank the same one first.
    pub same_top: usize,
}

/// A file, after its header. It has a row for each token in the second half of each context, but the last.
struct Saved<R> {
    reader: BufReader<R>,
    vocabulary: usize,
    rows: usize,
}

/// One token's logits, in steps of `scale` above a floor. Those far below the largest are cut off at that floor.
struct Row {
    scale: f64,
    steps: Vec<u16>,
}

impl<R: Read> Saved<R> {
    fn open(file: R) -> Result<Self> {
        let mut saved = Self { reader: BufReader::new(file), vocabulary: 0, rows: 0 };
        ensure!(saved.bytes(8)? == b"_logits_", "the saved logits are in a format that gyre does not know");
        let [context, vocabulary, chunks] =
            bytemuck::pod_read_unaligned::<[u32; 3]>(&saved.bytes(12)?).map(|size| size as usize);
        let is_sane = (1..=LARGEST_VOCABULARY).contains(&vocabulary)
            && (3..=LARGEST_VOCABULARY).contains(&(context * chunks));
        ensure!(is_sane, "the saved logits have a damaged header");
        // The text's tokens.
        saved.bytes(4 * context * chunks)?;
        Ok(Self { vocabulary, rows: chunks * scored(context), ..saved })
    }

    fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.reader.read_exact(&mut bytes).context("the saved logits are missing or cut short")?;
        Ok(bytes)
    }

    fn row(&mut self) -> Result<Row> {
        let [scale, floor] = bytemuck::pod_read_unaligned::<[f32; 2]>(&self.bytes(8)?);
        ensure!(scale.is_finite() && floor.is_finite(), "the logits are not finite");
        let mut steps: Vec<u16> =
            bytemuck::pod_collect_to_vec(&self.bytes(2 * self.vocabulary.next_multiple_of(2))?);
        steps.truncate(self.vocabulary);
        Ok(Row { scale: scale.into(), steps })
    }
}

impl Row {
    fn top(&self) -> Option<usize> {
        (0..self.steps.len()).max_by_key(|&token| self.steps[token])
    }

    /// Normalized afresh over `tokens`, so that the rounding to steps has no effect of the first order.
    fn log_probabilities(&self, tokens: &[usize]) -> Vec<f64> {
        let logits = tokens.iter().map(|&token| self.scale * f64::from(self.steps[token]));
        let total = logits.clone().map(f64::exp).sum::<f64>().ln();
        logits.map(|logit| logit - total).collect()
    }
}

/// How many tokens of a context get a row.
pub fn scored(context: usize) -> usize {
    context - context / 2 - 1
}

/// Fails unless `file` is whole and its logits are finite.
pub fn check(file: impl Read) -> Result<()> {
    let mut saved = Saved::open(file)?;
    (0..saved.rows).try_for_each(|_| saved.row().map(drop))
}

pub fn difference(peer: impl Read, gyre: impl Read) -> Result<Difference> {
    let (mut peer, mut gyre) = (Saved::open(peer)?, Saved::open(gyre)?);
    let is_alike = (peer.rows, peer.vocabulary) == (gyre.rows, gyre.vocabulary);
    ensure!(is_alike && peer.rows > 0, "the two sides saved the logits of different tokens");
    let mut difference = Difference { tokens: peer.rows, ..Difference::default() };
    for _ in 0..peer.rows {
        let (theirs, ours) = (peer.row()?, gyre.row()?);
        // A token that both sides cut off has a far smaller probability than the floor would give it.
        let kept: Vec<_> =
            (0..peer.vocabulary).filter(|&token| theirs.steps[token] | ours.steps[token] != 0).collect();
        let pairs = theirs.log_probabilities(&kept).into_iter().zip(ours.log_probabilities(&kept));
        let kl: f64 = pairs.map(|(p, q)| p.exp() * (p - q)).sum();
        difference.mean_kl += kl / peer.rows as f64;
        difference.largest_kl = difference.largest_kl.max(kl);
        difference.same_top += usize::from(theirs.top() == ours.top());
    }
    Ok(difference)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two rows over a vocabulary of three, in which a step multiplies a probability by `factor`.
    fn saved(factor: f32, rows: [[u16; 3]; 2]) -> Vec<u8> {
        let mut file = [b"_logits_", bytemuck::cast_slice(&[6u32, 3, 1]), &[0; 24]].concat();
        for [a, b, c] in rows {
            file.extend(bytemuck::cast_slice(&[factor.ln(), -16.0]));
            file.extend(bytemuck::cast_slice(&[a, b, c, 0]));
        }
        file
    }

    #[test]
    fn the_divergence_is_that_of_the_saved_distributions() {
        let peer = saved(3.0, [[2, 1, 0], [1, 5, 2]]);
        let found = difference(&*peer, &*saved(3.0, [[1, 2, 0], [1, 5, 2]])).unwrap();
        // Of (3/4, 1/4) from (1/4, 3/4).
        let kl = 3f64.ln() / 2.0;
        assert!((found.largest_kl - kl).abs() < 1e-6 && (found.mean_kl - kl / 2.0).abs() < 1e-6);
        assert_eq!((found.tokens, found.same_top), (2, 1));

        let error = |gyre: &[u8]| difference(&*peer, gyre).err().unwrap().to_string();
        assert_eq!(error(&saved(f32::NAN, [[0; 3]; 2])), "the logits are not finite");
        assert!((0..peer.len()).all(|length| error(&peer[..length]).contains("cut short")));
    }
}
