//! Alternates two contenders, so that a machine's drift falls on both alike.

use std::fmt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// One run's result, under the names that `dipper run --json` and `dipper bench model --json` print.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Speed {
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

/// The median of some runs, and their range.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
}

impl Spread {
    /// That of one or more values.
    pub fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self { median: values[last / 2].midpoint(values[last.div_ceil(2)]), lowest: values[0], highest: values[last] }
    }

    /// Those of prefill and of decode, over one or more runs.
    pub fn of(runs: &[Speed]) -> [Self; 2] {
        [|run: &Speed| run.prefill_tokens_per_second, |run: &Speed| run.decode_tokens_per_second]
            .map(|rate| Self::new(runs.iter().map(rate).collect()))
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.2} tokens/s ({:.2} to {:.2})", self.median, self.lowest, self.highest)
    }
}

/// Runs each contender `repeats` times, in the order A B B A A B …
pub fn alternate<T>(repeats: usize, contenders: [&mut dyn FnMut() -> Result<T>; 2]) -> Result<[Vec<T>; 2]> {
    let mut runs = [Vec::new(), Vec::new()];
    for contender in [0, 1, 1, 0].into_iter().cycle().take(2 * repeats) {
        runs[contender].push(contenders[contender]()?);
    }
    Ok(runs)
}

/// Runs a command, without a shell, and reads the last line that it prints, which is JSON with these `keys`.
pub fn run_peer<T: DeserializeOwned>(command: &str, keys: &str) -> Result<T> {
    let words = shlex::split(command)
        .filter(|words| !words.is_empty())
        .with_context(|| format!("--against `{command}` is no command"))?;
    let output = Command::new(&words[0]).args(&words[1..]).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run `{}`", words[0]))?;
    ensure!(output.status.success(), "`{command}` failed: {}", output.status);
    let printed = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(printed.trim_end().lines().last().unwrap_or_default())
        .with_context(|| format!("`{command}` must end with a line of JSON that has {keys}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_drift_falls_on_both_contenders_alike() {
        let clock = std::cell::Cell::new(0.0);
        let tick =
            || Ok(Speed { prefill_tokens_per_second: clock.replace(clock.get() + 1.0), decode_tokens_per_second: 0.0 });
        let [first, second] = alternate(2, [&mut { tick }, &mut { tick }]).unwrap().map(|runs| Spread::of(&runs)[0]);
        assert_eq!([first.lowest, first.highest, second.lowest, second.highest], [0.0, 3.0, 1.0, 2.0]);
        assert_eq!(first.median, second.median);
    }
}
