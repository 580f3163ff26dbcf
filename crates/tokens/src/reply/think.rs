//! Sets apart the reasoning of a reply that begins with `<think>…</think>`.

use std::mem::take;

use super::Piece;
use super::stream::{Characters, Finder};
use crate::calls::Marker;

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

/// How a model writes the two markers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Markers {
    /// Each is a token, and the same letters in other tokens are text.
    Ids { open: u32, close: u32 },
    /// Each is several ordinary tokens.
    Spelled,
}

impl Markers {
    /// The opening and the closing one.
    pub(crate) fn both(self) -> [Marker; 2] {
        let [open, close] = match self {
            Self::Ids { open, close } => [Some(open), Some(close)],
            Self::Spelled => [None; 2],
        };
        [Marker { spelling: OPEN, id: open }, Marker { spelling: CLOSE, id: close }]
    }
}

#[derive(Debug)]
enum Stage {
    /// Holds whitespace, and what may be the start of a spelled marker.
    Start(String),
    Reasoning,
    Answer,
}

#[derive(Debug)]
pub(super) struct ThinkReader {
    markers: Markers,
    characters: Characters,
    stage: Stage,
    /// Finds the closing marker where it is spelled.
    close: Finder,
    /// The newlines after a marker are layout, which templates put back.
    after_marker: bool,
}

impl ThinkReader {
    pub(super) fn new(markers: Markers, opened: bool) -> Self {
        let spelled = matches!(markers, Markers::Spelled).then(|| CLOSE.to_owned());
        Self {
            markers,
            characters: Characters::default(),
            stage: if opened { Stage::Reasoning } else { Stage::Start(String::new()) },
            close: Finder::new(spelled.as_slice()),
            after_marker: opened,
        }
    }

    pub(super) fn is_reasoning(&self) -> bool {
        matches!(self.stage, Stage::Reasoning)
    }

    pub(super) fn push(&mut self, id: u32, bytes: &[u8], pieces: &mut Vec<Piece>) {
        if let Markers::Ids { open, close } = self.markers
            && (id == open || id == close)
        {
            let rest = self.characters.flush();
            self.text(&rest, pieces);
            match self.stage {
                Stage::Start(_) | Stage::Reasoning => {
                    return self.enter(if id == open { Stage::Reasoning } else { Stage::Answer });
                }
                Stage::Answer => {}
            }
        }
        let text = self.characters.push(bytes);
        self.text(&text, pieces);
    }

    pub(super) fn finish(&mut self, pieces: &mut Vec<Piece>) {
        let rest = self.characters.flush();
        self.text(&rest, pieces);
        match &mut self.stage {
            Stage::Start(held) => pieces.push(Piece::Answer(take(held))),
            Stage::Reasoning => pieces.push(Piece::Reasoning(self.close.flush())),
            Stage::Answer => {}
        }
    }

    fn text(&mut self, mut text: &str, pieces: &mut Vec<Piece>) {
        if self.after_marker {
            text = text.trim_start_matches('\n');
            self.after_marker = text.is_empty();
        }
        match &mut self.stage {
            Stage::Start(held) => {
                held.push_str(text);
                let spelled = matches!(self.markers, Markers::Spelled);
                let start = held.trim_start();
                if let Some(rest) = start.strip_prefix(OPEN).filter(|_| spelled).map(str::to_owned) {
                    self.enter(Stage::Reasoning);
                    self.text(&rest, pieces);
                } else if !(start.is_empty() || spelled && OPEN.starts_with(start)) {
                    pieces.push(Piece::Answer(take(held)));
                    self.stage = Stage::Answer;
                }
            }
            Stage::Reasoning => {
                let (before, after) = self.close.push(text);
                pieces.push(Piece::Reasoning(before));
                if let Some(after) = after {
                    self.enter(Stage::Answer);
                    self.text(&after, pieces);
                }
            }
            Stage::Answer => pieces.push(Piece::Answer(text.to_owned())),
        }
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.after_marker) = (stage, true);
    }
}
