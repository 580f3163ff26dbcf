//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(15);
const BAR: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";

pub(super) struct Progress {
    bar: ProgressBar,
    total: u64,
    last_line: Instant,
}

impl Progress {
    /// Announces a download of `total` bytes, of which an earlier one left `present`.
    pub fn start(subject: &str, total: u64, present: u64) -> Self {
        let resumed = if present > 0 { format!(", resuming after {}", DecimalBytes(present)) } else { String::new() };
        eprintln!("Downloading {subject} ({}{resumed})", DecimalBytes(total));
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar =
            ProgressBar::new(total).with_style(style).with_position(present).with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        Self { bar, total, last_line: Instant::now() }
    }

    /// Records that one file has gone from `before` bytes to `after`.
    pub fn moved(&mut self, before: u64, after: u64) {
        self.bar.set_position((self.bar.position() + after).saturating_sub(before));
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            eprintln!("Downloaded {} of {}", DecimalBytes(self.bar.position()), DecimalBytes(self.total));
        }
    }

    pub fn note(&self, text: &str) {
        self.bar.suspend(|| eprintln!("{text}"));
    }
}
